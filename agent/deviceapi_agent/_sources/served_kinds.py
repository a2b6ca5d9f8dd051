"""Learns from the node's server which kinds to mirror, so that a user's kind needs no code in the agent's image."""

import contextlib
from collections.abc import Callable, Iterable

from deviceapi.errors import Unavailable
from deviceapi.internal.codec.built_in_kinds import BUILT_IN_KINDS
from deviceapi.internal.fleet.mirrors import GPU_KINDS
from deviceapi.objects import Object
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_client import Clientset, ObjectKey, Result

_POLL_SECONDS = 10.0


class ServedKinds:
    """The reconciler that polls for the mirrored kinds besides Gpu and GpuNode."""

    def __init__(self, clientset: Clientset, local: LocalInformers) -> None:
        self._clientset = clientset
        self._local = local
        self.classes = _to_mirror(BUILT_IN_KINDS)
        """Each kind's class by `Kind.resource`."""
        self.has_synced = False
        """Whether the server has answered, so that `classes` has users' kinds too."""
        self.on_change: Callable[[], None] = lambda: None

    async def __call__(self, _: ObjectKey) -> Result:
        if self._local.gpu_nodes.connected:
            with contextlib.suppress(Unavailable):  # The GpuNode's mirror tells of a server that is down.
                classes = _to_mirror((*BUILT_IN_KINDS, *await self._clientset.discover_kinds()))
                if classes != self.classes or not self.has_synced:
                    self.classes = classes
                    self.has_synced = True
                    self.on_change()
        return Result(requeue_after=_POLL_SECONDS)


def _to_mirror(classes: Iterable[type[Object]]) -> dict[str, type[Object]]:
    return {cls._kind.resource: cls for cls in classes if cls._kind.mirrored and cls._kind not in GPU_KINDS}
