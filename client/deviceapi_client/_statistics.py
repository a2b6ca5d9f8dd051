"""Snapshots of what the SDK's parts are doing, for metrics, debugging and tests. Any thread may take one."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class InformerStatistics:
    """This is a snapshot of an informer, or of another source of a controller."""

    kind: str
    """The kind's name, such as Gpu. For a `ClusterInformer`, this is its list method's name without `list_`."""
    api_version: str = ""
    namespace: str = ""
    label_selector: str = ""
    field_selector: str = ""
    connected: bool = True
    problem: str = ""
    """Why its last list or watch failed, if none has worked since."""
    staleness: float = 0.0
    """Seconds since its server was last heard from."""
    resource_version: str = ""
    objects: int = 0
    backlog: int = 0
    """Changes that wait for its handlers, or are being handled."""
    lists: int = 0
    """How often it has listed, the first time included."""
    is_of_kubernetes: bool = False
    """Whether its kind is one of Kubernetes' own, such as Pod."""


@dataclass(frozen=True, kw_only=True)
class QueueStatistics:
    """This snapshot counts the keys of a `WorkQueue` in each state."""

    ready: int
    """Keys that wait for a worker."""
    running: int
    delayed: int
    """Keys that wait for a retry or a requeue."""


@dataclass(frozen=True, kw_only=True)
class ControllerStatistics:
    """This is a snapshot of a `Controller`."""

    name: str
    has_synced: bool
    """Whether its sources have synced once, so that its workers could begin."""
    queue: QueueStatistics
    sources: tuple[InformerStatistics, ...]
    reconciles: Mapping[str, int]
    """The number of finished reconciles, by outcome: success, requeue, error or terminal_error."""
    reconcile_seconds: float
    hung: int = 0
    """The number of running reconciles that have taken longer than `hung_after`."""
    self_wakes: int = 0
    """The number of reconciles that ran only because their key keeps waking itself."""

    @property
    def is_idle(self) -> bool:
        """Whether it has nothing to do until a change comes or time passes."""
        has_work = self.queue.ready or self.queue.running or any(source.backlog for source in self.sources)
        return self.has_synced and not has_work


@dataclass(frozen=True, kw_only=True)
class ElectionStatistics:
    """This is a snapshot of a manager's leader election."""

    lease: str
    """The Lease, as NAMESPACE/NAME."""
    identity: str
    """This replica's name in the Lease."""
    leader: str
    """Who held the Lease when it was last read."""
    is_leader: bool
    problem: str
    """Why the last attempt to read or write the Lease failed."""
    is_busy: bool
    """Whether it has yet to act on what it knows, or has won and its work is still starting."""


@dataclass(frozen=True, kw_only=True)
class ClientsetStatistics:
    """This is a snapshot of the informers and controllers that run on a `Clientset`."""

    informers: tuple[InformerStatistics, ...]
    controllers: tuple[ControllerStatistics, ...]
    election: ElectionStatistics | None = None
