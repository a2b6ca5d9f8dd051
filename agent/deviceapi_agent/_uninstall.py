"""The chart's pre-delete hook, which stops the agents, and then removes what they have written to the Nodes.

An agent that stops resumes the monitors that it has paused. The hook does that for the agents that were not running.
"""

import asyncio
import contextlib
import sys

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, Conflict, NotFound
from deviceapi.internal.cluster.connection import STRATEGIC_MERGE, Cluster, Document
from deviceapi.internal.vocabulary import GPUS_READY, HEALTH_LABEL
from deviceapi_agent._repair.monitors.labels import labels_of, resuming_patch
from deviceapi_agent._reporting.node_health_label import LAST_HEALTH
from deviceapi_agent._reporting.node_taint import taint_patch
from deviceapi_agent._sources.taints import taint_value

_WAIT_SECONDS = 120
_ATTEMPTS = 5
_NODES_AT_ONCE = 8


async def uninstall(cluster: Cluster, namespace: str, name: str) -> None:
    """Reports its errors and goes on, since an unreachable node must not block the uninstall."""
    try:
        await _stop_the_pods(cluster, f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}")
    except (ApiError, TimeoutError) as error:
        print(f"Some agents may write to their Nodes again: {str(error) or 'not every pod has stopped'}")
    semaphore = asyncio.Semaphore(_NODES_AT_ONCE)

    async def clean(node: Document) -> None:
        async with semaphore:
            for what, remove in _REMOVALS.items():
                try:
                    await remove(cluster, node)
                except ApiError as error:
                    print(f"{node['metadata']['name']} may keep {what}: {error}")

    try:
        async for page in cluster.pages("/api/v1/nodes", {}):
            await asyncio.gather(*map(clean, page["items"]))
    except ApiError as error:
        print(f"Some Nodes may keep {', '.join(_REMOVALS)}: {error}")


async def _stop_the_pods(cluster: Cluster, path: str) -> None:
    async with asyncio.timeout(_WAIT_SECONDS):
        with contextlib.suppress(NotFound):
            await cluster.request("DELETE", path, {"propagationPolicy": "Foreground"})
            while await cluster.get(path):  # noqa: ASYNC110 (the hook has no right to watch)
                await asyncio.sleep(0.5)


def _path_of(node: Document) -> str:
    return f"/api/v1/nodes/{node['metadata']['name']}"


async def _remove_taint(cluster: Cluster, node: Document) -> None:
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            if taint_value(node):
                await cluster.patch(_path_of(node), taint_patch(node, ""))
            return
        except Conflict:
            if not attempts_left:
                raise
            node = await cluster.get(_path_of(node))


async def _remove_label_and_condition(cluster: Cluster, node: Document) -> None:
    conditions = node.get("status", {}).get("conditions", ())
    if HEALTH_LABEL in labels_of(node) or any(each["type"] == GPUS_READY for each in conditions):
        patch = {
            "metadata": {"labels": {HEALTH_LABEL: None}, "annotations": {LAST_HEALTH: None}},
            "status": {"conditions": [{"type": GPUS_READY, "$patch": "delete"}]},
        }
        await cluster.patch(f"{_path_of(node)}/status", patch, STRATEGIC_MERGE)


async def _resume_monitors(cluster: Cluster, node: Document) -> None:
    if patch := resuming_patch(labels_of(node)):
        await cluster.patch(f"{_path_of(node)}/status", patch)


_REMOVALS = {
    "the taint": _remove_taint,
    "the health label and the condition": _remove_label_and_condition,
    "the pause of the monitors": _resume_monitors,
}


async def _main(namespace: str, name: str) -> None:
    async with Cluster(None, None, "device-agent-uninstall", Clock()) as cluster:
        await uninstall(cluster, namespace, name)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
