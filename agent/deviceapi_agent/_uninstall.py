"""The chart's pre-delete hook, which stops the agents while they still have the rights to report their shutdown."""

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
            while await cluster.get(path):  # noqa: ASYNC110 (the hook has no right to watch)
                await asyncio.sleep(0.5)


if __name__ == "__main__":
    try:
        asyncio.run(stop_the_pods(*sys.argv[1:]))
    except (ApiError, TimeoutError) as error:  # An unreachable node must not block the uninstall.
        print(f"Some Nodes may keep their last GpusReady condition: {str(error) or 'not every pod has stopped'}")
