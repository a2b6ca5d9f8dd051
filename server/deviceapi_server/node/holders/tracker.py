"""Tracks which containers hold each GPU, by polling the kubelet's pod-resources socket, which has no watch."""

import asyncio
import contextlib
import copy
import functools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.wire.device_v1alpha1 import Allocation, PreparedClaim
from deviceapi.wire.pod_resources_v1 import PodList
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.config.settings import Settings
from deviceapi_server.node.holders.init_containers import InitContainers
from deviceapi_server.node.holders.kubelet import CheckpointEntry, Kubelet
from deviceapi_server.node.holders.listed_holders import Owners, claimed_in, listed_holders
from deviceapi_server.node.holders.pod_uids import PodName, PodUids
from deviceapi_server.node.model.claims import Claimed, admins_among, key_of, unlisted_holders, without_admins
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.view import NodeView
from deviceapi_server.system.parts import Part
from deviceapi_server.system.sockets import Identity
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
# While no GPU is held, polls can be rare: no holder can end, and Allocate reports a new one at once.
IDLE_POLL_SECONDS = 10.0
_PENDING_POLL_SECONDS = 0.25
# An allocation that the kubelet has not listed within this time belonged to a pod that failed admission.
PENDING_SECONDS = 30.0
# An unchanged holder's confirmed_time is refreshed only this often, to avoid a write for every poll.
_RECONFIRM_SECONDS = 60.0
# The holders are unknown for a moment at each restart of the kubelet, which is no problem to report.
UNKNOWN_SECONDS = 30.0
# A list of this size has a few hundred devices, and takes a few milliseconds. A longer one is processed on a thread.
_QUICK_LISTING_BYTES = 16 * 1024


class _Pending(NamedTuple):
    """An allocation whose pod the kubelet has not listed yet."""

    gpu_uuid: str
    resource: str
    since: float


class HolderTracker(Part):
    """Keeps each GPU's holders up to date in the inventory.

    When the kubelet is unreachable or its list cannot be trusted, the holders are marked unknown, never empty.
    """

    def __init__(
        self,
        kubelet: Kubelet,
        init_containers: InitContainers,
        inventory: Inventory,
        settings: Settings,
        clock: Clock,
    ) -> None:
        self._kubelet = kubelet
        self._init_containers = init_containers
        self._pod_uids = PodUids(clock)
        self._inventory = inventory
        self._clock = clock
        self._is_a_device_plugin = settings.plugin_kubelet is not None
        self._uses_dra = settings.dra
        sees_allocations = settings.dra or self._is_a_device_plugin
        self._idle_poll_seconds = IDLE_POLL_SECONDS if sees_allocations else POLL_SECONDS
        # A static pod's name ends in the node's, which may have a domain that our host name lacks.
        self._static_pod = re.compile(rf"-{re.escape(settings.node.lower().partition('.')[0])}(\.|$)")
        self.trigger = Trigger(clock)
        self._trusted_kubelet: Identity | None = None
        self._pending: dict[str, _Pending] = {}
        self._refreshing = asyncio.Lock()
        self._pacer = Pacer()
        self._warnings = LogOnce(log, "The GPUs' holders are unknown: %s")
        self._unknown_since: float | None = None
        self._claims: Sequence[PreparedClaim] = ()
        # The kubelet lists a claim until its Unprepare has returned, and only the record says whose it was.
        self._unprepared: list[PreparedClaim] = []
        self._pods: set[tuple[str, str]] = set()
        self._admins: set[Claimed] = set()
        self.listed_claims: frozenset[Claimed] | None = None
        """The claimed devices of our DRA driver that the kubelet lists, or None while its list cannot be trusted."""
        self.on_listed_claims: Callable[[], None] = lambda: None
        inventory.subscribe(self._on_view_change)

    def problems(self) -> dict[str, str]:
        if self._unknown_since is None or self._clock.monotonic() - self._unknown_since < UNKNOWN_SECONDS:
            return {}
        return {"holders": self.why_unknown}

    @property
    def why_unknown(self) -> str:
        cause = self._warnings.text
        return cause and f"they are unknown, so no GPU is drained or reset: {cause}"

    def note_allocation(self, gpu_uuid: str, resource: str, device_ids: Sequence[str]) -> None:
        """Counts the devices as held from now on, before the kubelet has listed their pod."""
        if not self._pending:
            self.trigger.fire()
        self._pending |= dict.fromkeys(device_ids, _Pending(gpu_uuid, resource, self._clock.monotonic()))
        record = self._inventory.records[gpu_uuid]
        noted = {held.device_id for held in record.allocations if not held.container}
        unnamed = [Allocation(device_id=id, resource=resource) for id in dict.fromkeys(device_ids) if id not in noted]
        if unnamed:
            self._inventory.set_holders(gpu_uuid, [*record.allocations, *unnamed], known=record.allocations_known)

    def note_claims(self, claims: Sequence[PreparedClaim], unrecorded_admins: Collection[Claimed]) -> None:
        """Replaces the set of prepared DRA claims.

        New claims count as holders at once, and removed ones stop counting.
        """
        self._admins = admins_among(claims, unrecorded_admins)
        gone = set(map(key_of, self._claims)) - set(map(key_of, claims))
        earlier = [claim for claim in self._unprepared if key_of(claim) not in gone]
        self._unprepared = earlier + [claim for claim in self._claims if key_of(claim) in gone]
        self._claims = claims
        for record in list(self._inventory.records.values()):
            kept = [
                held for held in record.allocations if not held.claim or (held.container and held.claim not in gone)
            ]
            holders = [*without_admins(kept, self._admins), *unlisted_holders(record.uuid, kept, claims, self._pods)]
            self._inventory.set_holders(record.uuid, holders, known=record.allocations_known)
        if self._inventory.is_known:
            self.trigger.fire()

    async def assume_checkpoint_holders(self) -> None:
        """Treats every pod in the checkpoint as a possible holder, until the kubelet says which of them still run."""
        with contextlib.suppress(OSError):
            self._set_possible_holders((await self._kubelet.read_checkpoint()).entries)

    async def run(self) -> None:
        await self.trigger.wait()  # The first trigger comes when the GPUs have been discovered.
        while True:
            await self.refresh()
            await self.trigger.wait(self._poll_interval())

    async def refresh(self) -> None:
        """Queries the kubelet once, and updates every GPU's holders."""
        async with self._refreshing:
            asked_at = self._clock.monotonic()
            try:
                listed, doubtful, doubtful_entries = await self._query_kubelet()
            except OSError as error:
                # Without our device plugin the checkpoint only grows stale, and adds nothing to the last list.
                if self._is_a_device_plugin:
                    await self.assume_checkpoint_holders()
                self._mark_unknown(str(error))
                return
            self._note_problem(self._describe_doubts(doubtful_entries) if doubtful else "")
            # A new pod stays pending until the checkpoint has its UID, so that its name and UID appear together.
            listed_ids = {held.device_id for allocations in listed.values() for held in allocations if held.pod_uid}
            self._pending = {
                id: pending
                for id, pending in self._pending.items()
                if pending.since > asked_at or (id not in listed_ids and asked_at - pending.since < PENDING_SECONDS)
            }
            async for uuid in self._pacer.paced(list(self._inventory.records)):
                if record := self._inventory.records.get(uuid):
                    unnamed = [
                        Allocation(device_id=id, resource=pending.resource)
                        for id, pending in self._pending.items()
                        if pending.gpu_uuid == uuid
                    ]
                    found = [
                        held for held in listed.get(uuid, []) if held.pod_uid or held.device_id not in self._pending
                    ]
                    named = self._with_confirmation_times(record, without_admins(found, self._admins))
                    holders = [*named, *unnamed, *unlisted_holders(uuid, named, self._claims, self._pods)]
                    self._inventory.set_holders(uuid, holders, known=uuid not in doubtful)
            # Only a device plugin can make the kubelet resolve doubtful entries, which would otherwise block a GPU
            # for as long as the checkpoint file lasts.
            self._set_possible_holders(doubtful_entries if self._is_a_device_plugin else ())

    def _describe_doubts(self, entries: Iterable[CheckpointEntry]) -> str:
        uids = sorted({entry.pod_uid for entry in entries})
        pod = f"the pod with the UID {uids[0]}" + (f" and {len(uids) - 1} more" if len(uids) > 1 else "")
        if self._uses_dra:
            return (
                f"the kubelet's checkpoint still has a GPU that a device plugin gave to {pod}; delete that pod, "
                "or if it is gone, let the server see the kubelet's folder pods, beside pod-resources"
            )
        return f"the kubelet's checkpoint gives a GPU to {pod}, which may have ended; restart the kubelet if it has"

    def _set_possible_holders(self, entries: Iterable[CheckpointEntry]) -> None:
        possible = [Allocation(device_id=entry.device_id, resource=entry.resource) for entry in sorted(entries)]
        self._inventory.set_possible_holders(possible)

    def _on_view_change(self, old: NodeView, new: NodeView) -> None:
        if new.gpus is not old.gpus:
            self.trigger.fire()

    def _poll_interval(self) -> float:
        if self._warnings.text:
            return POLL_SECONDS
        if self._pending:
            return _PENDING_POLL_SECONDS
        is_idle = all(
            record.allocations_known and not record.allocations for record in self._inventory.records.values()
        )
        return self._idle_poll_seconds if is_idle else POLL_SECONDS

    def _note_problem(self, problem: str) -> None:
        self._warnings.update([problem] if problem else [])
        if not problem:
            self._unknown_since = None
        elif self._unknown_since is None:
            self._unknown_since = self._clock.monotonic()

    def _mark_unknown(self, problem: str) -> None:
        self._note_problem(problem)
        self.listed_claims = None
        self._unprepared = []
        for record in list(self._inventory.records.values()):
            self._inventory.set_holders(record.uuid, record.allocations, known=False)

    async def _query_kubelet(self) -> tuple[dict[str, list[Allocation]], set[str | None], list[CheckpointEntry]]:
        """Returns the holders by GPU UUID, the GPUs that may have more, and the checkpoint's entries for those."""
        checkpoint = await self._kubelet.read_checkpoint()
        listing = await self._kubelet.list_pods()
        records = self._inventory.records.values()
        owners = Owners(records, [*self._unprepared, *self._claims])
        on_record = [held for record in records for held in record.allocations]
        is_long = listing.pods.ByteSize() > _QUICK_LISTING_BYTES
        find = functools.partial(listed_holders, listing.pods, owners)
        by_gpu = await asyncio.to_thread(find) if is_long else find()
        listed = [held for allocations in by_gpu.values() for held in allocations]
        if listing.kubelet != self._trusted_kubelet:
            self._check_caught_up(listing.pods, listed, on_record)
        self._trusted_kubelet = listing.kubelet
        self._pods = {(pod.namespace, pod.name) for pod in listing.pods.pods} if self._claims else set()
        claimed = claimed_in(listing.pods)
        listed_keys = {key for key, _ in claimed}
        self._unprepared = [claim for claim in self._unprepared if key_of(claim) in listed_keys]
        if claimed != self.listed_claims:
            self.listed_claims = claimed
            self.on_listed_claims()
        of_gpus = frozenset(entry for entry in checkpoint.entries if owners.of_device_id(entry.device_id))
        pairing = self._pod_uids.pair(checkpoint._replace(entries=of_gpus), listing.pods, listed, on_record)
        uids = {name: uid for uid, name in pairing.names.items()}
        for held in listed:
            held.pod_uid = held.pod_uid or uids.get(PodName(held.namespace, held.pod), "")
        unlisted = await self._init_containers.holders(of_gpus, listing.pods, listed, pairing)
        # Keep a known holder that cannot be confirmed now, since it may still be running.
        doubted = [copy.copy(held) for held in on_record if held.pod_uid and held.device_id in unlisted.doubtful_ids]
        for held in (*unlisted.holders, *doubted):
            by_gpu.setdefault(owners.of_device_id(held.device_id) or "", []).append(held)
        doubtful_entries = [entry for entry in of_gpus if entry.device_id in unlisted.doubtful_ids]
        return by_gpu, set(map(owners.of_device_id, unlisted.doubtful_ids)), doubtful_entries

    def _check_caught_up(self, pods: PodList, listed: list[Allocation], on_record: list[Allocation]) -> None:
        """Raises ConnectionError if a restarted kubelet's list may be incomplete.

        Until it has synced with the API server, a kubelet lists only its static pods, whatever else is running.
        """
        has_synced = any(not self._static_pod.search(pod.name) for pod in pods.pods)
        if not (has_synced or {held.device_id for held in on_record} <= {held.device_id for held in listed}):
            raise ConnectionError("the kubelet lists none of the cluster's pods, as it does just after a restart")

    def _with_confirmation_times(self, record: GpuRecord, listed: list[Allocation]) -> list[Allocation]:
        """Stamps the holders with the current time, unless they are unchanged and were confirmed recently."""
        now = self._clock.now()
        before = [held for held in record.allocations if held.container]
        # All of a GPU's holders share one confirmation time.
        age = (now - before[0].confirmed_time.ToDatetime(UTC)).total_seconds() if before else 0
        if list(map(_holder_key, before)) == list(map(_holder_key, listed)) and 0 <= age < _RECONFIRM_SECONDS:
            return before
        for held in listed:
            held.confirmed_time.FromDatetime(now)
        return listed


def _holder_key(held: Allocation) -> tuple[str, ...]:
    pod = held.namespace, held.pod, held.pod_uid, held.container
    return *pod, held.device_id, held.device_uuid, held.resource, held.claim, str(held.is_claim_shared)
