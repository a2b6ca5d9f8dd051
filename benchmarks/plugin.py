"""The kubelet's side: device-apiserver on SQLite, on the real nvidia-ml-py and a stand-in library with 8 GPUs."""

import asyncio
import contextlib
import itertools
import random
import sys
import time
from typing import Any

from benchmarks.common import WRITERS, Figures, cpu_seconds, median_ms, report, resident_mib, sample_gpu, scratch, timed
from benchmarks.floor import Floor, bare_server
from benchmarks.sdk import write
from deviceapi.errors import Expired
from deviceapi.internal.runtime.sockets import dial
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.wire import device_plugin_v1beta1 as wire
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_client import Clientset
from deviceapi_fake import FakeKubelet
from deviceapi_fake._profiles import load_profile
from deviceapi_server.node.model.devices import KnownGpu
from deviceapi_server.plugin.topology import Topology
from tests.support.nvml import StubNode, build_stub, gpu
from tests.support.processes import ROOT, run

LOAD_WATCHERS, STALLED = 200, 20


def cube_mesh() -> list[dict[str, Any]]:
    meshed = list(load_profile("cube-mesh", 8, "node").gpus.values())
    peers = [[peer for peer in range(8) if peer != index] for index in range(8)]
    links = [
        [peer for peer, link in zip(peers[index], each.links, strict=True) for _ in range(link.nvlinks)]
        for index, each in enumerate(meshed)
    ]
    return [
        gpu(index, minor=index, nvlinks=links[index], pcie=[30 if peer // 4 == index // 4 else 50 for peer in range(8)])
        for index in range(8)
    ]


def import_times() -> Figures:
    """Taken in turn, so that the machine's moods fall on all of them."""
    programs = {
        "import grpc ms": "import grpc",
        "import sdk ms": "from deviceapi_client import *",
        "import sdk alone ms": "import sys; sys.modules['pydantic'] = None; from deviceapi_client import *",
    }
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(15):
        for name, code in programs.items():
            started = time.perf_counter()
            run("python", "-c", code).check_returncode()
            seconds[name].append(time.perf_counter() - started)
    return {name: median_ms(each) for name, each in seconds.items()}


def slowest_choice_ms() -> float:
    """Every size, on every number of free GPUs up to 16, with random links and nothing cached."""
    dice, gpus = random.Random(0), [KnownGpu(str(index), Hardware(), True) for index in range(16)]
    for one, other in itertools.combinations(gpus, 2):
        nvlinks = dice.choice([0, 0, 1, 2])
        one.hardware.links.add(peer_uuid=other.uuid, nvlinks=nvlinks)
        other.hardware.links.add(peer_uuid=one.uuid, nvlinks=nvlinks)
    seconds = []
    for free, size in itertools.combinations_with_replacement(range(16, 0, -1), 2):
        started = time.process_time()
        Topology(gpus).choose([each.uuid for each in gpus[:free]], [], size)
        seconds.append(time.process_time() - started)
    return max(seconds) * 1000


async def load(target: str) -> None:
    """Run in a process of its own: watchers, some of which never read, and writers going flat out."""
    async with Clientset(target) as clientset, TaskScope() as tasks:
        gpus = clientset.device_v1alpha1.gpus

        async def watch(stalls: bool) -> None:
            while True:
                with contextlib.suppress(Expired):
                    async with gpus.watch() as events:
                        await asyncio.sleep(3600 * stalls)
                        # Not decoded: a client that is itself too slow would spare the server its work.
                        while await events._feed._stream.next(None):  # noqa: SLF001
                            pass

        async def keep_writing(number: int) -> None:
            own = await gpus.create(sample_gpu(number))
            while True:
                await write(gpus, own)

        for number in range(LOAD_WATCHERS):
            tasks.spawn(watch(number < STALLED), "watcher")
        for number in range(WRITERS):
            tasks.spawn(keep_writing(number), "writer")
        await asyncio.sleep(2)
        print("loaded", flush=True)
        await asyncio.Event().wait()


async def share_of_a_core(pid: int) -> float:
    await asyncio.sleep(1)
    used = cpu_seconds(pid)
    await asyncio.sleep(30)
    return (cpu_seconds(pid) - used) / 30 * 100


async def measure() -> Figures:
    figures = import_times() | {"slowest choice ms": slowest_choice_ms()}
    with scratch() as processes:
        node = StubNode(processes, build_stub(processes.folder))
        node.describe(cube_mesh())
        node.install()
        async with (
            FakeKubelet(processes.kubelet_socket) as kubelet,
            bare_server() as floor,
            Clientset(processes.target) as clientset,
        ):
            starts, imports = [], []
            for _ in range(25):  # In turn, so that the machine's moods fall on both.
                await kubelet.drop_plugins()
                started = time.perf_counter()
                run("python", "-c", "import grpc").check_returncode()
                imports.append(time.perf_counter() - started)
                started, server = time.perf_counter(), node.start()
                await kubelet.wait_for_allocatable(8)
                starts.append(time.perf_counter() - started)
                await server.logs("Serving the Device API")
                server.terminate()
                await server.ends()
            figures |= {"start ms": median_ms(starts), "import grpc between starts ms": median_ms(imports)}

            server, gpus = await node.serve(), clientset.device_v1alpha1.gpus
            await kubelet.wait_for_allocatable(8)
            async with contextlib.AsyncExitStack() as watchers:
                for _ in range(10):
                    await watchers.enter_async_context(gpus.watch())
                figures["idle %"] = await share_of_a_core(server.pid)
                await kubelet.admit("holder")
                figures["idle % with a pod"] = await share_of_a_core(server.pid)
                await kubelet.end("holder")
            figures["resident MiB"], figures["floor resident MiB"] = (
                resident_mib(server.pid),
                resident_mib(floor.pid),
            )

            delays = []
            for index in list(range(8)) * 5:
                await asyncio.sleep(0.02)
                started = time.perf_counter()
                node.say(f"xid {index} 48")
                await kubelet.wait_for_allocatable(7)
                delays.append(time.perf_counter() - started)
                await gpus.clear_fault(node.uuids[index])
                await kubelet.wait_for_allocatable(8)
            figures["xid ms"] = median_ms(delays)
            figures |= await calls(processes, node.uuids, floor, gpus)

            node.say("hang 0", "xid 1 79")
            await kubelet.wait_for_allocatable(7)
            started = time.perf_counter()
            server.terminate()
            await server.ends()
            figures["sigterm ms"] = (time.perf_counter() - started) * 1000
    return figures


async def calls(processes: Any, uuids: list[str], floor: Floor, gpus: Any) -> Figures:
    channel: Any = dial(processes.kubelet_socket.with_name("nvidia-gpu.sock"))
    async with channel:

        def method(name: str, request: Any) -> Any:
            rpc, data = channel.unary_unary(f"/v1beta1.DevicePlugin/{name}"), request.SerializeToString()
            return lambda: rpc(data)

        allocate = method("Allocate", wire.Selections(containers=[wire.Selection(ids=uuids[:1])]))
        prefer = method(
            "GetPreferredAllocation", wire.PreferenceRequest(containers=[wire.Choice(available=uuids, size=4)])
        )
        await timed(allocate, 50)
        figures = {"first prefer ms": (await timed(prefer, 1))[0] * 1000}
        seconds: dict[str, list[float]] = {"allocate ms": [], "prefer ms": [], "empty call ms": []}
        for _ in range(10):
            for name, call in zip(seconds, (allocate, prefer, floor.empty_call), strict=True):
                seconds[name] += await timed(call, 200)
        figures |= {name: median_ms(each) for name, each in seconds.items()}

        loading = processes.start("python", "-m", "benchmarks.plugin", processes.target, PYTHONPATH=str(ROOT))
        await loading.logs("loaded")
        started, before = time.perf_counter(), int((await gpus.list()).metadata.resource_version)
        loaded = sorted(await timed(allocate, 1000, pause=0.005))
        written = int((await gpus.list()).metadata.resource_version) - before
        assert loading.poll() is None, loading.log
        loading.kill()
        return figures | {
            "loaded allocate p99 ms": loaded[990] * 1000,
            "loaded writes/s": written / (time.perf_counter() - started),
        }


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(load(sys.argv[1]))
    else:
        report(asyncio.run(measure()))
