"""The mirror on a real kube-apiserver and etcd: some simulated nodes with the real agent, and the rest as objects."""

import asyncio
import contextlib
import json
import logging
import re
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.common import Figures, cpu_seconds, median_ms, report, resident_mib, scratch, timed
from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.v1alpha1 import Condition
from deviceapi_client import InformerFactory
from deviceapi_deploy._agent import definitions
from tests.support.api_server import api_server
from tests.support.helpers import until
from tests.support.nvml import StubNode, build_stub, gpu
from tests.support.processes import ROOT, run_async
from tests.support.real_cluster import GPU_NODES, GPUS, LEASES, NAMESPACE, RealCluster, works

SIMULATED, NODES, GPUS_EACH = 20, int(sys.argv[1]) if sys.argv[1:] else 2000, 8
SILENT_NODES, FAULTY_EVERY = 10, 100
_WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="(?:gpus|gpunodes|nodes|events)".*verb="(?:POST|PATCH|DELETE)".* (\d+)$',
    re.M,
)
_RENEWALS = re.compile(r'^apiserver_request_total\{.*resource="leases".*verb="(?:POST|PATCH)".* (\d+)$', re.M)


async def counted(cluster: RealCluster, work: Awaitable[None]) -> tuple[int, int]:
    """By the API server's own count: writes of Leases, and all others."""

    def counts() -> list[int]:
        text = cluster.server.get("/metrics")
        return [sum(map(int, each.findall(text))) for each in (_RENEWALS, _WRITES)]

    await asyncio.sleep(1)
    before = counts()
    await work
    await asyncio.sleep(1)
    renewals, others = (after - earlier for after, earlier in zip(counts(), before, strict=True))
    return renewals, others


async def writes(cluster: RealCluster) -> Figures:
    """One node's clock is moved in steps of half a second."""
    node = cluster.nodes["node-0"]

    async def minutes(count: int, xid: int = 0) -> None:
        for _ in range(count * 120):
            node.clock.advance(0.5)
            await (node.inject_xid(0, xid) if xid else node.settle())

    async def storm() -> None:
        await minutes(5, xid=13)
        await minutes(2)

    async def restart(gracefully: bool) -> None:
        await cluster.stop_agent("node-0", gracefully=gracefully)
        await cluster.start_agent("node-0")

    async with node.kubelet() as kubelet:
        await kubelet.admit("trainer", GPUS_EACH)
        await minutes(1)
        for name in list(cluster.nodes)[1:]:
            await cluster.stop_agent(name, gracefully=False)
        figures = {
            "quiet writes": sum(await counted(cluster, minutes(10))) / 10,
            "storm writes": float((await counted(cluster, storm()))[1]),
            "writes after a kill": float((await counted(cluster, restart(False)))[1]),
            "writes for a stop": float((await counted(cluster, restart(True)))[1]),
        }
    for name in list(cluster.nodes)[1:]:
        await cluster.start_agent(name)
    return figures


async def load_the_rest(cluster: RealCluster) -> None:
    """Copies of one node's objects. While the definitions lack the status subresource, each takes one write."""
    admin, scope = cluster.admin, {"labelSelector": "device.nvidia.com/node=node-1"}
    originals = [(path, each) for path in (GPUS, GPU_NODES, LEASES) for each in (await admin.get(path, scope))["items"]]
    for definition in definitions():
        del definition["spec"]["versions"][0]["subresources"]
        await cluster.apply(definition)
    await asyncio.sleep(3)
    numbers = iter(range(SIMULATED, NODES))

    async def load() -> None:
        for number in numbers:
            for index, (path, original) in enumerate(originals):
                text = json.dumps(original).replace("node-1", f"node-{number}")
                copy = json.loads(re.sub(r"(?i)(gpu-)[0-9a-f]{8}", rf"\g<1>{number:08x}", text))
                copy["metadata"] = {key: copy["metadata"][key] for key in ("name", "labels", "ownerReferences")}
                if path == LEASES:
                    copy["spec"]["renewTime"] = (
                        f"{2000 if number >= NODES - SILENT_NODES else 2100}-01-01T00:00:00.000000Z"
                    )
                elif path == GPUS and (number * GPUS_EACH + index) % FAULTY_EVERY == 0:
                    copy["status"]["summary"]["ready"] = "False"
                    copy["status"]["conditions"] = [{"type": "Ready", "status": "False", "reason": "XidError"}]
                await admin.request("POST", path, copy)

    await asyncio.gather(*(load() for _ in range(8)))
    await cluster.install()
    await asyncio.sleep(10)  # A changed definition has the API server fill its cache anew, and ends every watch.
    await until(lambda: works(admin.get(GPUS, {"resourceVersion": "0", "fieldSelector": "spec.nodeName=none"})), 300)
    await asyncio.sleep(45)


async def latencies(cluster: RealCluster) -> Figures:
    node, heard = cluster.nodes["node-2"], asyncio.Queue[float]()
    async with (
        cluster.clientset() as fleet,
        InformerFactory(fleet) as informers,
        node.clientset() as local,
        node.kubelet() as kubelet,
    ):
        informer, gpus, name = informers.device_v1alpha1.gpus, fleet.device_v1alpha1.gpus, node.gpus[0]
        await informer.add_event_handler(
            on_update=lambda old, new: (
                new.status.faults and not old.status.faults and heard.put_nowait(time.perf_counter())
            )
        ).wait_for_sync()
        mirror, xids, cordons = f"node-2.{name.lower()}", [], []
        for _ in range(30):
            began = time.perf_counter()
            await node.inject_xid(name, 48)
            xids.append(await heard.get() - began)
            await local.device_v1alpha1.gpus.clear_fault(name)
            await asyncio.sleep(0.3)
            began, cordon = time.perf_counter(), Condition(type="OperatorReady", status="False")
            asking = asyncio.create_task(gpus.set_condition(mirror, cordon))
            await kubelet.wait_for_allocatable(GPUS_EACH - 1)
            cordons.append(time.perf_counter() - began)
            await asking
            await gpus.remove_condition(mirror, "OperatorReady")
            await asyncio.sleep(0.3)
    return {"xid ms": median_ms(xids), "cordon ms": median_ms(cordons)}


async def readers(cluster: RealCluster) -> Figures:
    async def not_ready() -> None:
        done = await run_async("device-ctl", f"--kubeconfig={cluster.kubeconfig}", "get", "gpus", "--not-ready")
        assert done.stdout.count("Unknown") == SILENT_NODES * GPUS_EACH, done.stderr

    async def fleet_report() -> None:
        done = await run_async("device-ctl", f"--kubeconfig={cluster.kubeconfig}", "report", "-o", "html")
        assert f"{NODES * GPUS_EACH:,} GPUs" in done.stdout, done.stderr

    figures = {"not ready s": statistics.median(await timed(not_ready, 5))}
    figures["report s"] = statistics.median(await timed(fleet_report, 3))
    for side in ("us", "peer", "lightkube"):
        arguments = "-m", "benchmarks.fleet_sync", side, cluster.kubeconfig, NODES * GPUS_EACH
        done = await run_async("python", *arguments, PYTHONPATH=str(ROOT))
        assert done.returncode == 0, (side, done.returncode, done.stderr)
        figures |= json.loads(done.stdout)
    return figures


async def costs(cluster: RealCluster) -> Figures:
    admin = cluster.admin
    document = (await admin.get(GPUS, {"fieldSelector": f"spec.nodeName=node-{SIMULATED}", "resourceVersion": "0"}))[
        "items"
    ][0]
    gpu_path, numbers = f"{GPUS}/{document['metadata']['name']}/status", iter(range(10**6))

    async def cpu_ms(work: Callable[[], Awaitable[Any]], times: int) -> float:
        before = sum(map(cpu_seconds, cluster.server.pids))
        await timed(work, times)
        return (sum(map(cpu_seconds, cluster.server.pids)) - before) / times * 1000

    def change() -> Awaitable[Any]:
        status = document["status"] | {"bootId": str(next(numbers))}
        return admin.patch(gpu_path, [{"op": "add", "path": "/status", "value": status}])

    def renew() -> Awaitable[Any]:
        renewed = {"spec": {"renewTime": f"2100-01-01T00:00:00.{next(numbers):06}Z"}}
        return admin.patch(f"{LEASES}/gpus.node-{SIMULATED}", renewed)

    async def start_an_agent() -> None:
        await cluster.stop_agent("node-3", gracefully=False)
        before = (await admin.get(f"{LEASES}/gpus.node-3"))["spec"]["renewTime"]
        await cluster.start_agent("node-3")
        await asyncio.sleep(0.5)
        while (await admin.get(f"{LEASES}/gpus.node-3"))["spec"]["renewTime"] == before:  # noqa: ASYNC110
            await asyncio.sleep(0.5)

    figures = {"renewal ms": await cpu_ms(renew, 1000), "change ms": await cpu_ms(change, 500)}
    figures |= {
        "start ms": await cpu_ms(start_an_agent, 20),
        "bytes": float(len(json.dumps(document, separators=",:"))),
    }
    async with contextlib.AsyncExitStack() as watches:
        version = (await change())["metadata"]["resourceVersion"]
        for number in range(1000):
            if number % 10 == 0:  # A client has only so many connections.
                api = await watches.enter_async_context(Cluster(cluster.kubeconfig, None, "bench", Clock()))
            watch = api.watch(GPUS, {"fieldSelector": f"spec.nodeName=other-{number}"}, version)
            await anext(await watches.enter_async_context(contextlib.aclosing(watch)))
        return figures | {"watchers ms": await cpu_ms(change, 500) - figures["change ms"]}


async def idle_mib(cluster: RealCluster) -> float:
    kubeconfig = await cluster.add_node("whole")
    with scratch() as processes:
        node = StubNode(processes, build_stub(processes.folder))
        node.describe([gpu(index, minor=index, pcie=[50] * 8) for index in range(GPUS_EACH)])
        node.install()
        server = await node.serve("--node-name=whole")
        agent = processes.start("device-agent", "--node-name=whole", f"--namespace={NAMESPACE}", KUBECONFIG=kubeconfig)
        await until(lambda: works(cluster.admin.get(f"{LEASES}/gpus.whole")))
        await asyncio.sleep(10)
        return resident_mib(server.pid) + resident_mib(agent.pid)


async def main() -> None:
    logging.disable(logging.WARNING)
    with api_server() as server:
        async with RealCluster(server, nodes=SIMULATED, gpus=GPUS_EACH) as cluster:
            figures, empty = await writes(cluster), sum(map(resident_mib, server.pids))
            print(figures, file=sys.stderr)
            await load_the_rest(cluster)
            figures["cluster MiB"] = (sum(map(resident_mib, server.pids)) - empty) / (NODES * GPUS_EACH) * 1000
            for measure in (latencies, readers, costs):
                figures |= await measure(cluster)
                print(figures, file=sys.stderr)
            report(figures | {"idle MiB": await idle_mib(cluster)})


if __name__ == "__main__":
    asyncio.run(main())
