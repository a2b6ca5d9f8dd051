"""device-controller on a real kube-apiserver and etcd, when hundreds of a large fleet's nodes fall silent at once."""

import asyncio
import json
import logging
import re
import time
from typing import Any

from benchmarks.common import cpu_seconds, report, resident_mib, scratch
from deviceapi.internal.vocabulary import GPUS_READY, HEALTH_LABEL
from deviceapi_deploy import _controller
from tests.support.api_server import api_server
from tests.support.helpers import until
from tests.support.real_cluster import ACCOUNT, GPU_NODES, GPUS, LEASES, NAMESPACE, RealCluster

NODES, SILENT_NODES, GPUS_EACH = 2000, 300, 8


async def load_copies(cluster: RealCluster) -> None:
    """Copies node-0. Only the nodes that will fall silent get Gpus and a Node, since no others' are read."""
    admin = cluster.admin
    originals = [(path, each) for path in (LEASES, GPU_NODES, GPUS) for each in (await admin.get(path))["items"]]
    status = {"conditions": [{"type": GPUS_READY, "status": "True", "reason": "AllGpusInService"}]}
    numbers = iter(range(1, NODES))

    async def create(path: str, document: dict[str, Any]) -> None:
        await admin.request("POST", path, document)
        if path != LEASES:
            await admin.patch(f"{path}/{document['metadata']['name']}/status", {"status": document["status"]})

    async def load() -> None:
        for number in numbers:
            name = f"node-{number}"
            if number <= SILENT_NODES:
                metadata = {"name": name, "labels": {HEALTH_LABEL: "healthy"}}
                await create("/api/v1/nodes", {"metadata": metadata, "status": status})
            for path, original in originals:
                copy = json.loads(json.dumps(original).replace("node-0", name))
                copy["metadata"] = {key: copy["metadata"].get(key) for key in ("name", "labels", "annotations")}
                if path == LEASES:
                    copy["spec"]["renewTime"] = "2100-01-01T00:00:00.000000Z"
                if path != GPUS or number <= SILENT_NODES:
                    await create(path, copy)

    await asyncio.gather(*(load() for _ in range(8)))


async def main() -> None:
    logging.disable(logging.WARNING)
    with api_server() as server, scratch() as processes:
        async with RealCluster(server, nodes=1, gpus=GPUS_EACH) as cluster:
            await load_copies(cluster)
            for manifest in _controller.rights(ACCOUNT, NAMESPACE):
                await cluster.apply(manifest)
            flags = f"--namespace={NAMESPACE}", f"--leader-lease=device-controller.{ACCOUNT}"
            kubeconfig = await cluster.kubeconfig_of(f"{ACCOUNT}-controller", "controller")
            program = processes.start("device-controller", *flags, KUBECONFIG=kubeconfig)
            await program.logs("now leads")
            await asyncio.sleep(15)
            figures = {"idle MiB": resident_mib(program.pid)}

            released_at = time.monotonic()
            for number in range(1, SILENT_NODES + 1):
                await cluster.admin.patch(f"{LEASES}/gpus.node-{number}", {"spec": {"holderIdentity": None}})
            cpu = cpu_seconds(program.pid)
            await until(lambda: "now Unknown" in program.log, timeout=120)
            figures["first node s"] = time.monotonic() - released_at
            await asyncio.sleep(released_at + 60 - time.monotonic())
            figures["nodes in a minute"] = program.log.count("now Unknown")
            while program.log.count("now Unknown") < SILENT_NODES and program.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            figures["last node s"] = time.monotonic() - released_at
            counts = re.findall(r"[:,] (\d+) [A-Z]", program.log)
            figures["writes"] = sum(map(int, counts))
            figures["peak MiB"] = resident_mib(program.pid, peak=True)
            figures["CPU s"] = cpu_seconds(program.pid) - cpu
            green = await cluster.admin.get(GPUS, {"fieldSelector": "status.summary.ready=True"})
            assert len(green["items"]) == GPUS_EACH, program.log
            report(figures)


if __name__ == "__main__":
    asyncio.run(main())
