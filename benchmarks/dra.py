"""device-apiserver --dra on SQLite and the stand-in library with 8 GPUs, against a real kube-apiserver and etcd."""

import asyncio
import functools
import os
import re
import stat
import time

from benchmarks.common import Figures, median_ms, report, resident_mib, scratch, timed
from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.cluster.reflector import JsonReflector
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.sockets import call_once
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.wire import dra_v1 as wire
from deviceapi_client import Clientset
from deviceapi_fake import FakeKubelet
from deviceapi_server.dra.slices import PATH
from tests.support.api_server import ApiServer, api_server
from tests.support.nvml import VERSION, StubNode, build_stub, gpu

NODE, CLAIMS, QUIET_SECONDS = "node", "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims", 65


def slice_writes(api: ApiServer) -> int:
    """By the API server's own count."""
    pattern = r'^apiserver_request_total\{.*resource="resourceslices".*verb="(?:POST|PUT|PATCH|DELETE)".* (\d+)$'
    return sum(map(int, re.findall(pattern, api.get("/metrics"), re.M)))


async def allocated_claim(cluster: Cluster) -> bytes:
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}]
    claim = await cluster.request(
        "POST", CLAIMS, {"metadata": {"name": "job"}, "spec": {"devices": {"requests": requests}}}
    )
    results = [{"request": "gpu", "driver": "gpu.nvidia.com", "pool": NODE, "device": "gpu-0"}]
    await cluster.request(
        "PUT", f"{CLAIMS}/job/status", claim | {"status": {"allocation": {"devices": {"results": results}}}}
    )
    name = wire.ClaimName(namespace="default", name="job", uid=claim["metadata"]["uid"])
    return wire.ClaimNames(claims=[name]).SerializeToString()


async def measure() -> Figures:
    with api_server() as api, scratch() as processes:
        node, kubeconfig = StubNode(processes, build_stub(processes.folder)), api.kubeconfig("admin", api.admin_token)
        node.describe([gpu(index, minor=index) for index in range(8)])
        node.install()
        (node.root / "dev").mkdir()
        for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in range(8))):
            os.mknod(node.root / "dev" / name, stat.S_IFCHR | 0o666, 0)  # Device 0 needs no root.
        (node.root / "usr/lib/x86_64-linux-gnu" / f"libcuda.so.{VERSION}").touch()
        (registry := processes.folder / "registry").mkdir()
        async with (
            Cluster(kubeconfig, None, "benchmark", Clock()) as cluster,
            FakeKubelet(processes.kubelet_socket),
            Clientset(processes.target) as clientset,
            TaskScope() as tasks,
        ):
            await cluster.request("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})
            slices, changed = JsonReflector(cluster, PATH, f"spec.nodeName={NODE}", Backoff(0.1, 1)), asyncio.Event()
            slices.on_change = lambda _: changed.set()
            tasks.spawn(slices.run(), "slices")

            async def until_listed(count: int) -> None:
                while sum(len(each["spec"]["devices"] or ()) for each in slices.objects.values()) != count:
                    await changed.wait()
                    changed.clear()

            async def call(method: str) -> None:
                path = f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}"
                answer = wire.Preparations.FromString(await call_once(next(registry.iterdir()), path, claim, 10))
                assert not any(each.error for each in answer.claims.values()), answer

            flags = f"--kubeconfig={kubeconfig}", f"--node-name={NODE}", f"--plugins-registry={registry}"
            server, claim = await node.serve("--dra", *flags), await allocated_claim(cluster)
            await asyncio.wait_for(until_listed(8), 20)
            faults, prepares = [], []
            for index in list(range(8)) * 5:
                await asyncio.sleep(0.05)
                started = time.perf_counter()
                node.say(f"xid {index} 48")
                await until_listed(7)
                faults.append(time.perf_counter() - started)
                await clientset.device_v1alpha1.gpus.clear_fault(node.uuids[index])
                await until_listed(8)
                prepares += await timed(functools.partial(call, "NodePrepareResources"), 1)
                await call("NodeUnprepareResources")

            await call("NodePrepareResources")
            before = slice_writes(api)
            assert before > len(faults)
            await asyncio.sleep(QUIET_SECONDS)
            return {
                "fault ms": median_ms(faults),
                "prepare ms": median_ms(prepares),
                "quiet writes": slice_writes(api) - before,
                "MiB": resident_mib(server.pid),
            }


if __name__ == "__main__":
    report(asyncio.run(measure()))
