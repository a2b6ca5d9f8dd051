"""Decides which nodes are silent, and when to look at what each has left in the cluster."""

import abc
import math
from dataclasses import dataclass
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.conditions import find_condition
from deviceapi.internal.fleet.mirrors import LEASE_SECONDS, NODE_SILENT
from deviceapi.internal.vocabulary import READY
from deviceapi.objects import Object
from deviceapi.v1alpha1 import GpuNode
from deviceapi_client import Lister, ObjectKey, Result
from deviceapi_controller._kinds import MirroredKinds
from deviceapi_controller._leases import AgentLease, AgentLeases
from deviceapi_controller._marker import GRACE_SECONDS, Marker, Outcome

LONGEST_PAUSE_SECONDS = 1200.0
"""Only GpuNodes are watched. So a silent node's other objects are also read this often, in case one has changed."""


class Silence(NamedTuple):
    """What a node's Lease does not vouch for. A silence that differs from the last one gets a new grace period."""

    kinds: tuple[type[Object], ...]
    last_renewal: str = ""


@dataclass(slots=True)
class _Schedule:
    silence: Silence
    not_before: float
    due: float = -math.inf
    """When to look again, even if the GpuNode has not changed."""
    version: str = ""
    """The GpuNode's resource version before the last look."""
    pause: float = LEASE_SECONDS


class SilenceReconciler(abc.ABC):
    """Marks a node once its silence has outlasted the grace period.

    An agent that can write its mirrors but not its Lease undoes every marking. So the pause after each one doubles.
    """

    def __init__(
        self, leases: AgentLeases, gpu_nodes: Lister[GpuNode], kinds: MirroredKinds, marker: Marker, clock: Clock
    ) -> None:
        self._leases = leases
        self._gpu_nodes = gpu_nodes
        self._kinds = kinds
        self._marker = marker
        self._clock = clock
        self._schedules: dict[str, _Schedule] = {}

    def count(self) -> int:
        return len(self._schedules)

    async def __call__(self, key: ObjectKey) -> Result | None:
        node = key.name
        lease = self._leases.cached(node)
        silence = self._silence_of(node, lease)
        if silence is None:
            self._schedules.pop(node, None)
            return Result(requeue_after=lease.seconds_left) if lease.is_live else None
        schedule = self._schedules.get(node)
        if schedule is None or schedule.silence != silence:
            schedule = _Schedule(silence, not_before=self._clock.monotonic() + GRACE_SECONDS)
            self._schedules[node] = schedule
        gpu_node = self._gpu_nodes.get(node)
        version = gpu_node.metadata.resource_version if gpu_node else ""
        if self._seconds_to_next_look(schedule, version) <= 0:
            self._plan(schedule, await self._marker.mark(node, silence.kinds), version)
        return Result(requeue_after=max(self._seconds_to_next_look(schedule, version), 0))

    def _seconds_to_next_look(self, schedule: _Schedule, version: str) -> float:
        due = schedule.due if version == schedule.version else -math.inf
        return max(schedule.not_before, due) - self._clock.monotonic()

    def _plan(self, schedule: _Schedule, outcome: Outcome, version: str) -> None:
        now = self._clock.monotonic()
        schedule.version = version
        schedule.due = now + LONGEST_PAUSE_SECONDS if outcome is Outcome.NOTHING_TO_DO else -math.inf
        if outcome is Outcome.WRITTEN:
            schedule.not_before = now + schedule.pause
            schedule.pause = min(schedule.pause * 2, LONGEST_PAUSE_SECONDS)
        else:
            schedule.not_before = now + GRACE_SECONDS

    @abc.abstractmethod
    def _silence_of(self, node: str, lease: AgentLease) -> Silence | None: ...


class SilentNodes(SilenceReconciler):
    """The reconciler of nodes whose Lease has expired, was released, or is missing."""

    def _silence_of(self, node: str, lease: AgentLease) -> Silence | None:
        if lease.is_live:
            return None
        if gpu_node := self._gpu_nodes.get(node):
            # The SDK goes by the Lease that the mirror names, which may be in another release's namespace.
            ready = find_condition(gpu_node, READY)
            is_silent = ready is not None and ready.reason == NODE_SILENT
        else:
            is_silent = bool(lease.renewed)
        return Silence(self._kinds.classes, lease.renewed) if is_silent else None


class SilentKinds(SilenceReconciler):
    """The reconciler of nodes whose live Lease leaves a kind out.

    That is also true of every node that does not serve the kind. So these have a queue of their own, in which they
    delay no dead node.
    """

    def _silence_of(self, node: str, lease: AgentLease) -> Silence | None:
        kinds = tuple(cls for cls in self._kinds.classes if not lease.vouches_for(cls._kind))
        return Silence(kinds) if lease.is_live and kinds else None
