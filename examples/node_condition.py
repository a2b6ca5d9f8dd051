"""Reports GPU health to the cluster: the Node condition GPUsHealthy, and an Event each time that it changes.

One reconciler is driven by the node's GPUs and by its Node, so the condition is also restored if someone removes it.
Unlike device-agent's condition, this one goes stale if the program stops.
It needs $NODE_NAME, and the rights to list and watch nodes, patch nodes/status and create events.
"""

import os
import sys
from datetime import datetime
from typing import Any

from kubernetes.aio.client import CoreV1Api, V1Node

from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Manager

CONDITION = "GPUsHealthy"
NODE = os.environ.get("NODE_NAME", "")

manager = Manager("gpu-node-condition")
gpus = manager.informers.device_v1alpha1.gpus


def verdict_on(gpus: list[Gpu]) -> dict[str, str]:
    discovered = sorted((gpu for gpu in gpus if gpu.status.discovered), key=lambda gpu: gpu.status.hardware.index)
    out = [
        f"GPU {gpu.status.hardware.index} ({gpu.metadata.name}): {ready.message}"
        for gpu in discovered
        if (ready := find_condition(gpu, "Ready")) and ready.status == "False"
    ]
    if out:
        return {"status": "False", "reason": "GPUOutOfService", "message": "; ".join(out)}
    return {"status": "True", "reason": "AllGPUsInService", "message": f"All {len(discovered)} GPUs are in service"}


# Every GPU's change reconciles the one Node.
@manager.reconciler(V1Node, field_selector=f"metadata.name={NODE}", watches={Gpu: lambda _: [NODE]})
async def report(node: V1Node) -> None:
    verdict = verdict_on(gpus.lister.list())
    now = manager.clientset.clock.now()
    old = next((condition for condition in node.status.conditions or [] if condition.type == CONDITION), None)
    if old and verdict == {"status": old.status, "reason": old.reason, "message": old.message}:
        return
    since = old.last_transition_time if old and old.status == verdict["status"] else now
    condition = {"type": CONDITION, **verdict, "lastTransitionTime": since, "lastHeartbeatTime": now}
    # The version makes a write from a stale cache fail, and so keeps an Event from being sent twice.
    patch = {"metadata": {"resourceVersion": node.metadata.resource_version}, "status": {"conditions": [condition]}}
    core = CoreV1Api(await manager.api_client())
    await core.patch_node_status(NODE, patch, _content_type="application/strategic-merge-patch+json")
    if old or verdict["status"] == "False":
        await core.create_namespaced_event("default", event_for(node, verdict, now))


def event_for(node: V1Node, verdict: dict[str, str], now: datetime) -> dict[str, Any]:
    name = node.metadata.name
    return {
        "metadata": {"generateName": f"{name}."},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid},
        "type": "Normal" if verdict["status"] == "True" else "Warning",
        "reason": verdict["reason"],
        "message": verdict["message"][:1024],
        "source": {"component": "gpu-node-condition", "host": name},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


if __name__ == "__main__":
    if not NODE:
        sys.exit("set NODE_NAME to this node's name")
    manager.run()
