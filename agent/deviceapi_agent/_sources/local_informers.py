"""The agent's informers of its own node's Device API server."""

from datetime import datetime

from deviceapi.internal.fleet import mirrors
from deviceapi.internal.vocabulary import REBOOTED, SERVER_WRITER
from deviceapi.v1alpha1 import Event, Gpu, GpuNode
from deviceapi_client import Manager

SERVER_GRACE_SECONDS = 15.0
"""How long the server may be away before it counts as down. A restart takes less, so it causes no writes."""
POLL_SECONDS = 5.0
SERVER_DOWN = mirrors.SERVER_DOWN, "the node's Device API server does not answer"


class LocalInformers:
    """Holds the informers of the node's Gpus, GpuNode and Events, and tells whether the server is up."""

    def __init__(self, manager: Manager) -> None:
        self.clock = manager.clientset.clock
        informers = manager.informers.device_v1alpha1
        self.gpus = manager.informers.informer_for(Gpu, field_selector="status.discovered=true")
        self.gpu_nodes = informers.gpu_nodes
        self.events = informers.events
        self.events.add_event_handler(on_add=self._note_a_reboot, on_update=lambda _, new: self._note_a_reboot(new))
        self.rebooted_at: datetime | None = None
        """When the server last found that the node had rebooted."""
        self._disconnected_since: float | None = None

    def _note_a_reboot(self, event: Event) -> None:
        if event.reason == REBOOTED and event.writer == SERVER_WRITER and event.time:
            self.rebooted_at = max(event.time, self.rebooted_at or event.time)

    def is_up(self) -> bool | None:
        """Returns whether the server is up, or None while it may still be starting.

        A lost watch causes no event, so call this every `POLL_SECONDS`.
        """
        if self.gpus.connected and self.gpu_nodes.connected:
            self._disconnected_since = None
            return True
        if self._disconnected_since is None:
            self._disconnected_since = self.clock.monotonic()
        if self.clock.monotonic() - self._disconnected_since >= SERVER_GRACE_SECONDS:
            return False
        return True if self.gpus.has_synced and self.gpu_nodes.has_synced else None

    def gpu_node(self) -> GpuNode | None:
        return next(iter(self.gpu_nodes.lister.list()), None)
