"""Pairs the pod UIDs in the kubelet's checkpoint with the pod names in its list.

The two have only containers' names and device IDs in common. The list is current, but the checkpoint is written just
after a new pod is listed. Until then it gives that pod's devices to the ended pod that had them before.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.wire.device_v1alpha1 import Allocation
from deviceapi.wire.pod_resources_v1 import PodList
from deviceapi_server.node.holders.kubelet import Checkpoint
from deviceapi_server.system.sockets import Identity

# The kubelet writes its checkpoint well within this time of listing a pod's devices, or else fails the pod.
_CHECKPOINT_LAG_SECONDS = 1.0


class PodName(NamedTuple):
    """A pod's name, which another pod may take once this one has ended."""

    namespace: str
    name: str


class Pairing(NamedTuple):
    """What the kubelet's list says of the pods in its checkpoint, by UID."""

    names: dict[str, PodName]
    """The pods whose listed containers have exactly the devices that the checkpoint gives them."""
    running: set[str]
    """Those that have agreed with the list for longer than the checkpoint can lag."""
    ended: set[str]


class _Paired(NamedTuple):
    name: PodName
    since: float


class PodUids:
    """Remembers the name of each UID. A pod never changes its name, so a UID whose name loses its devices has ended."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._paired: dict[str, _Paired] = {}
        self._ended: set[str] = set()
        self._version: Identity | None = None

    def pair(
        self,
        checkpoint: Checkpoint,
        pods: PodList,
        listed: Iterable[Allocation],
        on_record: Iterable[Allocation],
    ) -> Pairing:
        """`checkpoint` must have been read before the pods were listed. `on_record` has the pairs of earlier runs."""
        now = self._clock.monotonic()
        in_checkpoint = defaultdict(set)
        for entry in checkpoint.entries:
            in_checkpoint[entry.pod_uid].add((entry.container, entry.device_id))
        in_list = defaultdict(set)
        for held in (held for held in listed if not held.claim):
            in_list[PodName(held.namespace, held.pod)].add((held.container, held.device_id))
        holder_of = {hold: name for name, holds in in_list.items() for hold in holds}
        containers = {(pod.namespace, pod.name, each.name) for pod in pods.pods for each in pod.containers}
        stored = {held.pod_uid: _Paired(PodName(held.namespace, held.pod), now) for held in on_record if held.pod}
        self._paired = {uid: paired for uid, paired in (stored | self._paired).items() if uid in in_checkpoint}

        # A namesake on the same devices must not revive an ended pod. The checkpoint's next write drops that pod.
        if checkpoint.version != self._version:
            self._version = checkpoint.version
            self._ended = set()
        pairing = Pairing({}, set(), self._ended)
        for uid, holds in in_checkpoint.items():
            candidates = {holder_of[hold] for hold in holds if hold in holder_of}
            if uid in pairing.ended or (uid in self._paired and self._paired[uid].name not in candidates):
                pairing.ended.add(uid)
            elif len(candidates) == 1:
                (name,) = candidates
                if {(container, id) for container, id in holds if (*name, container) in containers} == in_list[name]:
                    pairing.names[uid] = name
                    if now - self._paired.setdefault(uid, _Paired(name, now)).since >= _CHECKPOINT_LAG_SECONDS:
                        pairing.running.add(uid)
        return pairing
