"""What the kubelet and an operator get while the worst read-only peer and scraper do all that they can."""

import asyncio
import contextlib
import itertools
import re
import sys
import time
from typing import Any

from benchmarks.common import Figures, report, resident_mib, scratch, timed
from benchmarks.worst_peer import ABUSES
from deviceapi.errors import Forbidden
from deviceapi.internal.runtime.sockets import dial
from deviceapi.v1alpha1 import Condition, Gpu, ObjectMeta
from deviceapi.wire import device_plugin_v1beta1 as wire
from deviceapi_client import Clientset
from deviceapi_fake import FakeKubelet
from tests.support.nvml import StubNode, build_stub, gpu
from tests.support.processes import ROOT

STORES = ("8 GPUs", "full")


async def fill(gpus: Any) -> str:
    """With some objects of the largest size, and then as many small ones as fit. Returns a large one's name."""
    numbers = itertools.count()

    async def create(size: int) -> None:
        await gpus.create(Gpu(metadata=ObjectMeta(name=f"o{next(numbers)}", annotations={"a": "x" * size})))

    async def create_the_rest() -> None:
        with contextlib.suppress(Forbidden):
            while True:
                await create(500)

    for _ in range(16):
        await create(260_000)
    await asyncio.gather(*(create_the_rest() for _ in range(64)))
    return "o0"


async def measure(store: str) -> Figures:
    """Each abuse by itself, since one may crowd out a worse one, and then all together. The worst figures count."""
    with scratch() as processes:
        node, read_only = StubNode(processes, build_stub(processes.folder)), processes.folder / "ro/api.sock"
        node.describe([gpu(index, minor=index, pcie=[50] * 8) for index in range(8)])
        node.install()
        async with FakeKubelet(processes.kubelet_socket) as kubelet, Clientset(processes.target) as clientset:
            server = await node.serve(f"--read-only-bind-address={read_only}", "--metrics-bind-address=127.0.0.1:0")
            (port,), gpus = re.findall(r"on port (\d+)", server.log), clientset.device_v1alpha1.gpus
            largest, rounds = await fill(gpus) if store == "full" else node.uuids[0], []
            await kubelet.wait_for_allocatable(8)
            for abuses in [*([name] for name in ABUSES), list(ABUSES)]:
                arguments = ("-m", "benchmarks.worst_peer", read_only, port, largest, *abuses)
                peer = processes.start("python", *arguments, PYTHONPATH=str(ROOT))
                await peer.logs("abusing")
                rounds.append(await served(node, kubelet, gpus) | {"peak MiB": resident_mib(server.pid, peak=True)})
                print(store, *abuses, {key: round(each) for key, each in rounds[-1].items()}, file=sys.stderr)
                assert "Traceback" not in peer.log + server.log, (peer.log + server.log).partition("Traceback")[2][:999]
                peer.kill()
    return {f"{store}: {key}": max(each[key] for each in rounds) for key in rounds[0]}


async def served(node: StubNode, kubelet: FakeKubelet, gpus: Any) -> Figures:
    channel: Any = dial(kubelet.socket.with_name("nvidia-gpu.sock"))
    async with channel:
        allocate = channel.unary_unary("/v1beta1.DevicePlugin/Allocate")
        request = wire.Selections(containers=[wire.Selection(ids=node.uuids[:1])]).SerializeToString()
        seconds = sorted(await timed(lambda: allocate(request), 1000, pause=0.005))
    started = time.perf_counter()
    node.say("xid 1 48")
    await kubelet.wait_for_allocatable(7)
    heard = time.perf_counter()
    await gpus.set_condition(node.uuids[2], Condition(type="OperatorReady", status="False"))
    await kubelet.wait_for_allocatable(6)
    cordoned = time.perf_counter()
    await gpus.clear_fault(node.uuids[1])
    await gpus.remove_condition(node.uuids[2], "OperatorReady")
    await kubelet.wait_for_allocatable(8)
    taken = {"allocate p99 ms": seconds[990], "allocate worst ms": seconds[-1]}
    taken |= {"xid ms": heard - started, "cordon ms": cordoned - heard}
    return {key: each * 1000 for key, each in taken.items()}


if __name__ == "__main__":
    report({key: figure for store in sys.argv[1:] or STORES for key, figure in asyncio.run(measure(store)).items()})
