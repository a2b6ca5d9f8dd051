"""Reports GPU health to the cluster: the Node condition GPUsHealthy, and an Event each time that it changes.

One reconciler is driven by the node's GPUs and by its Node, so the condition is also restored if someone removes it.
It shows how to mix both kinds of informer. Unlike device-agent's condition, this one goes stale if the program stops.
It needs $NODE_NAME, and the rights to list and watch nodes, patch nodes/status and create events.
"""

import os
import sys
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from kubernetes.aio.client import CoreV1Api

from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Controller, Manager, ObjectKey
from deviceapi_client.cluster import ClusterInformer, connect

CONDITION = "GPUsHealthy"

manager = Manager("gpu-node-condition")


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


def reporter(nodes: ClusterInformer[Any], core: Any, name: str) -> Controller:
    gpus = manager.informers.device_v1alpha1.gpus
    node_key = ObjectKey(name)

    async def reconcile(key: ObjectKey) -> None:
        if key != node_key:
            controller.enqueue(node_key)  # Every GPU's change maps to the one Node, so reconcile that instead.
            return
        node = nodes.lister.get(name)
        if node is None:
            return
        verdict = verdict_on(gpus.lister.list())
        now = manager.clientset.clock.now()
        old = next((condition for condition in node.status.conditions or [] if condition.type == CONDITION), None)
        if old and verdict == {"status": old.status, "reason": old.reason, "message": old.message}:
            return
        since = old.last_transition_time if old and old.status == verdict["status"] else now
        condition = {"type": CONDITION, **verdict, "lastTransitionTime": since, "lastHeartbeatTime": now}
        # The version makes a write from a stale cache fail, and so keeps an Event from being sent twice.
        patch = {"metadata": {"resourceVersion": node.metadata.resource_version}, "status": {"conditions": [condition]}}
        await core.patch_node_status(name, patch, _content_type="application/strategic-merge-patch+json")
        if old or verdict["status"] == "False":
            await core.create_namespaced_event("default", event_for(node, verdict, now))

    controller = Controller(reconcile, gpus).watch(nodes, lambda _: [node_key])
    return controller


def event_for(node: Any, verdict: dict[str, str], now: datetime) -> dict[str, Any]:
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


@manager.lifespan
async def with_the_cluster() -> AsyncIterator[None]:
    async with connect() as api:
        core = CoreV1Api(api)
        name = os.environ["NODE_NAME"]
        async with ClusterInformer(core.list_node, field_selector=f"metadata.name={name}") as nodes:
            manager.add(reporter(nodes, core, name))
            yield


if __name__ == "__main__":
    if not os.environ.get("NODE_NAME"):
        sys.exit("set NODE_NAME to this node's name")
    manager.run()
