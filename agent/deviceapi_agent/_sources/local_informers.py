"""What the node's own server says, and whether it still does."""

from deviceapi.internal.fleet import mirrors
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_client import Manager

SERVER_GRACE_SECONDS = 15.0
"""A restart of the server takes less, and so costs the cluster nothing."""
LOOK_SECONDS = 5.0
SERVER_DOWN = mirrors.SERVER_DOWN, "the node's Device API server does not answer"


class LocalInformers:
    def __init__(self, manager: Manager) -> None:
        self.clock = manager.clientset.clock
        informers = manager.informers.device_v1alpha1
        self.gpus = manager.informers.informer_for(Gpu, field_selector="status.discovered=true")
        self.gpu_nodes = informers.gpu_nodes
        self.events = informers.events
        self._missed_since: float | None = None

    def is_up(self) -> bool | None:
        """None while it may still be starting. Nothing tells of a lost watch, so ask every `LOOK_SECONDS`."""
        if self.gpus.connected and self.gpu_nodes.connected:
            self._missed_since = None
            return True
        if self._missed_since is None:
            self._missed_since = self.clock.monotonic()
        if self.clock.monotonic() - self._missed_since >= SERVER_GRACE_SECONDS:
            return False
        return (self.gpus.has_synced and self.gpu_nodes.has_synced) or None

    def gpu_node(self) -> GpuNode | None:
        return next(iter(self.gpu_nodes.lister.list()), None)
