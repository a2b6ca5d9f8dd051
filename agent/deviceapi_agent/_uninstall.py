"""The chart's pre-delete hook. Helm would take the agents' rights away before they could say that they stop."""

import asyncio
import contextlib
import sys

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, NotFound
from deviceapi.internal.cluster.connection import Cluster

_WAIT_SECONDS = 120


async def stop_the_pods(namespace: str, name: str) -> None:
    path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}"
    async with asyncio.timeout(_WAIT_SECONDS), Cluster(None, None, "device-agent-uninstall", Clock()) as cluster:
        with contextlib.suppress(NotFound):
            await cluster.request("DELETE", path, {"propagationPolicy": "Foreground"})
            while await cluster.get(path):  # noqa: ASYNC110 (it has the right to get, and no more)
                await asyncio.sleep(0.5)


if __name__ == "__main__":
    try:
        asyncio.run(stop_the_pods(*sys.argv[1:]))
    except (ApiError, TimeoutError) as error:  # A node that is away must not keep the rest installed.
        print(f"Some Nodes may keep their last GpusReady condition: {str(error) or 'not every pod has stopped'}")
