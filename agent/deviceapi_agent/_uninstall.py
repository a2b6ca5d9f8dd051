"""The chart's pre-delete hook, which stops the agents while they still have the rights to report their shutdown.

An agent that stops resumes the monitors that it has paused. The hook does that for the agents that were not running.
"""

import asyncio
import contextlib
import sys

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, NotFound
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi_agent._repair.monitors.labels import labels_of, resuming_patch

_WAIT_SECONDS = 120


async def uninstall(cluster: Cluster, namespace: str, name: str) -> None:
    """Reports its errors and goes on, since an unreachable node must not block the uninstall."""
    try:
        await _stop_the_pods(cluster, f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}")
    except (ApiError, TimeoutError) as error:
        print(f"Some Nodes may keep their last GpusReady condition: {str(error) or 'not every pod has stopped'}")
    try:
        async for page in cluster.pages("/api/v1/nodes", {}):
            for node in page["items"]:
                await _resume_monitors(cluster, node)
    except ApiError as error:
        print(f"Some Nodes may keep their monitors paused: {error}")


async def _stop_the_pods(cluster: Cluster, path: str) -> None:
    async with asyncio.timeout(_WAIT_SECONDS):
        with contextlib.suppress(NotFound):
            await cluster.request("DELETE", path, {"propagationPolicy": "Foreground"})
            while await cluster.get(path):  # noqa: ASYNC110 (the hook has no right to watch)
                await asyncio.sleep(0.5)


async def _resume_monitors(cluster: Cluster, node: Document) -> None:
    name = node["metadata"]["name"]
    if patch := resuming_patch(labels_of(node)):
        try:
            await cluster.patch(f"/api/v1/nodes/{name}/status", patch)
        except ApiError as error:
            print(f"{name} may keep its monitors paused: {error}")


async def _main(namespace: str, name: str) -> None:
    async with Cluster(None, None, "device-agent-uninstall", Clock()) as cluster:
        await uninstall(cluster, namespace, name)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
