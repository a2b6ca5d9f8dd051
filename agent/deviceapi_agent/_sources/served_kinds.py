"""Learns from the node's server which kinds to mirror, so that a user's kind needs no code in the agent's image."""

import contextlib
from collections.abc import Callable, Iterable

from deviceapi.conditions import find_condition, is_condition_false
from deviceapi.errors import Unavailable
from deviceapi.internal.codec.built_in_kinds import BUILT_IN_KINDS
from deviceapi.internal.fleet.mirrors import GPU_KINDS
from deviceapi.internal.vocabulary import NICS_READY
from deviceapi.objects import Object
from deviceapi.v1alpha1 import Nic
from deviceapi_agent._sources.local_informers import LocalInformers
from deviceapi_client import Clientset, ObjectKey, Result

_POLL_SECONDS = 10.0
_KINDS_CHECK = "device.nvidia.com/KindsReady"


class ServedKinds:
    """The reconciler that polls for the mirrored kinds besides Gpu and GpuNode."""

    def __init__(self, clientset: Clientset, local: LocalInformers) -> None:
        self._clientset = clientset
        self._local = local
        self.classes: dict[str, type[Object]] = {}
        """Each kind's class by `Kind.resource`."""
        self.is_complete = False
        """Whether the server has answered and passes its `kinds` check, so that a kind not in `classes` is removed."""
        self.has_answered = False
        self.on_change: Callable[[], None] = lambda: None

    async def __call__(self, _: ObjectKey) -> Result:
        if self._local.gpu_nodes.connected:
            with contextlib.suppress(Unavailable):  # The GpuNode's mirror tells of a server that is down.
                # The check is read first. Otherwise a file that is mended between the calls would look removed.
                nodes = await self._clientset.device_v1alpha1.gpu_nodes.list()
                is_complete = not any(is_condition_false(node, _KINDS_CHECK) for node in nodes)
                classes = _to_mirror((*BUILT_IN_KINDS, *await self._clientset.discover_kinds()))
                if not any(find_condition(node, NICS_READY) for node in nodes):
                    del classes[Nic._kind.resource]  # A node with no ports costs the cluster no watch.
                if classes != self.classes or is_complete != self.is_complete or not self.has_answered:
                    self.has_answered = True
                    self.classes = classes
                    self.is_complete = is_complete
                    self.on_change()
        return Result(requeue_after=_POLL_SECONDS)


def _to_mirror(classes: Iterable[type[Object]]) -> dict[str, type[Object]]:
    return {cls._kind.resource: cls for cls in classes if cls._kind.mirrored and cls._kind not in GPU_KINDS}
