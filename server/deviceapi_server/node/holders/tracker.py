"""Which containers hold each GPU, from the kubelet's pod-resources socket. It has no watch, so it is polled."""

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
from deviceapi.wire.device_v1alpha1 import Allocation, PreparedClaim
from deviceapi.wire.pod_resources_v1 import PodList
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.config.settings import Settings
from deviceapi_server.node.holders.init_containers import InitContainers
from deviceapi_server.node.holders.kubelet import CheckpointEntry, Kubelet
from deviceapi_server.node.holders.listed_holders import Owners, claimed_in, listed_holders
from deviceapi_server.node.model.claims import Claimed, admins_among, key_of, unlisted_holders, without_admins
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.view import NodeView
from deviceapi_server.system.parts import Part
from deviceapi_server.system.sockets import Identity
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
# With no GPU held there is nothing to end, and a new holder comes through Allocate, which does not wait for a poll.
IDLE_POLL_SECONDS = 10.0
_PENDING_POLL_SECONDS = 0.25
# An allocation that the kubelet has not listed by then belonged to a pod that failed admission.
PENDING_SECONDS = 30.0
# Confirmations are not news, so they are stored only this often.
_RECONFIRM_SECONDS = 60.0
# A few hundred devices, which take a few milliseconds. A longer list is read on a thread.
_QUICK_LISTING_BYTES = 16 * 1024


class _Pending(NamedTuple):
    """An allocation whose pod the kubelet has not listed yet."""

    gpu_uuid: str
    resource: str
    since: float


class HolderTracker(Part):
    """Keeps each GPU's holders in the inventory. When the kubelet cannot be believed they are unknown, never none."""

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
        self._inventory = inventory
        self._clock = clock
        self._is_a_device_plugin = settings.plugin_kubelet is not None
        is_told_of_allocations = settings.dra or self._is_a_device_plugin
        self._idle_poll_seconds = IDLE_POLL_SECONDS if is_told_of_allocations else POLL_SECONDS
        # A static pod's name ends in the node's, which may have a domain that our host name lacks.
        self._static_pod = re.compile(rf"-{re.escape(settings.node.lower().partition('.')[0])}(\.|$)")
        self.trigger = Trigger(clock)
        self._trusted_kubelet: Identity | None = None
        self._pending: dict[str, _Pending] = {}
        self._refreshing = asyncio.Lock()
        self._pacer = Pacer()
        self._problem = ""
        self._claims: Sequence[PreparedClaim] = ()
        self._admins: set[Claimed] = set()
        self.listed_claims: frozenset[Claimed] | None = None
        """Those of our driver's name that the kubelet lists. None while it cannot be believed."""
        self.on_listed_claims: Callable[[], None] = lambda: None
        inventory.subscribe(self._follow_view)

    def note_allocation(self, gpu_uuid: str, resource: str, device_ids: Sequence[str]) -> None:
        """The devices count as held from now, though the kubelet has not yet said by whom."""
        if not self._pending:
            self.trigger.fire()
        self._pending |= dict.fromkeys(device_ids, _Pending(gpu_uuid, resource, self._clock.monotonic()))
        record = self._inventory.records[gpu_uuid]
        noted = {held.device_id for held in record.allocations if not held.container}
        if unnamed := [
            Allocation(device_id=id, resource=resource) for id in dict.fromkeys(device_ids) if id not in noted
        ]:
            self._inventory.set_holders(gpu_uuid, [*record.allocations, *unnamed], known=record.allocations_known)

    def note_claims(self, claims: Sequence[PreparedClaim], unrecorded_admins: Collection[Claimed]) -> None:
        """All that are prepared. They count from now, and one that has gone counts no more."""
        self._admins = admins_among(claims, unrecorded_admins)
        gone = set(map(key_of, self._claims)) - set(map(key_of, claims))
        self._claims = claims
        for record in list(self._inventory.records.values()):
            kept = [
                held for held in record.allocations if not held.claim or (held.container and held.claim not in gone)
            ]
            holders = [*without_admins(kept, self._admins), *unlisted_holders(record.uuid, kept, claims)]
            self._inventory.set_holders(record.uuid, holders, known=record.allocations_known)
        if self._inventory.is_known:
            self.trigger.fire()

    async def believe_the_checkpoint(self) -> None:
        """For as long as the kubelet has not said which of the pods in it still run."""
        with contextlib.suppress(OSError):
            self._note_possible((await self._kubelet.read_checkpoint()).entries)

    async def run(self) -> None:
        await self.trigger.wait()  # For the GPUs to be known.
        while True:
            await self.refresh()
            await self.trigger.wait(self._pause())

    async def refresh(self) -> None:
        async with self._refreshing:
            asked_at = self._clock.monotonic()
            try:
                listed, doubtful, doubtful_entries = await self._ask_kubelet()
            except OSError as error:
                # With no device plugin it only grows stale, and the last list has said all that it could.
                if self._is_a_device_plugin:
                    await self.believe_the_checkpoint()
                self._note_unknown(str(error))
                return
            self._problem = ""
            listed_ids = {held.device_id for allocations in listed.values() for held in allocations}
            self._pending = {
                id: pending
                for id, pending in self._pending.items()
                if pending.since > asked_at or (id not in listed_ids and asked_at - pending.since < PENDING_SECONDS)
            }
            async for uuid in self._pacer.paced(list(self._inventory.records)):
                if record := self._inventory.records.get(uuid):
                    unnamed = [
                        Allocation(device_id=id, resource=each.resource)
                        for id, each in self._pending.items()
                        if each.gpu_uuid == uuid
                    ]
                    named = self._confirmed(record, without_admins(listed.get(uuid, []), self._admins))
                    holders = [*named, *unnamed, *unlisted_holders(uuid, named, self._claims)]
                    self._inventory.set_holders(uuid, holders, known=uuid not in doubtful)
            # Only a device plugin can have the kubelet settle them, and no GPU may be kept out for good.
            self._note_possible(doubtful_entries if self._is_a_device_plugin else ())

    def _note_possible(self, entries: Iterable[CheckpointEntry]) -> None:
        possible = [Allocation(device_id=each.device_id, resource=each.resource) for each in sorted(entries)]
        self._inventory.set_possible_holders(possible)

    def _follow_view(self, old: NodeView, new: NodeView) -> None:
        if new.gpus is not old.gpus:
            self.trigger.fire()

    def _pause(self) -> float:
        if self._problem:
            return POLL_SECONDS
        if self._pending:
            return _PENDING_POLL_SECONDS
        is_idle = all(each.allocations_known and not each.allocations for each in self._inventory.records.values())
        return self._idle_poll_seconds if is_idle else POLL_SECONDS

    def _note_unknown(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("Who holds the GPUs is unknown: %s", problem)
        self._problem = problem
        self.listed_claims = None
        for record in list(self._inventory.records.values()):
            self._inventory.set_holders(record.uuid, record.allocations, known=False)

    async def _ask_kubelet(self) -> tuple[dict[str, list[Allocation]], set[str | None], list[CheckpointEntry]]:
        """The holders by the GPU's UUID, the GPUs that may have more, and the checkpoint's entries for those."""
        checkpoint = await self._kubelet.read_checkpoint()
        listing = await self._kubelet.list_pods()
        records = self._inventory.records.values()
        owners = Owners(records)
        on_record = [held for record in records for held in record.allocations]
        is_long = listing.pods.ByteSize() > _QUICK_LISTING_BYTES
        find = functools.partial(listed_holders, listing.pods, owners)
        by_gpu = await asyncio.to_thread(find) if is_long else find()
        listed = [held for allocations in by_gpu.values() for held in allocations]
        if listing.kubelet != self._trusted_kubelet:
            self._check_caught_up(listing.pods, listed, on_record)
        self._trusted_kubelet = listing.kubelet
        claimed = claimed_in(listing.pods)
        if claimed != self.listed_claims:
            self.listed_claims = claimed
            self.on_listed_claims()
        of_gpus = frozenset(entry for entry in checkpoint.entries if owners.of_device_id(entry.device_id))
        unlisted = await self._init_containers.holders(of_gpus, listing.pods, listed)
        # One that cannot be confirmed now has not ended for that.
        doubted = [copy.copy(held) for held in on_record if held.pod_uid and held.device_id in unlisted.doubtful_ids]
        for held in (*unlisted.holders, *doubted):
            by_gpu.setdefault(owners.of_device_id(held.device_id) or "", []).append(held)
        doubtful_entries = [entry for entry in of_gpus if entry.device_id in unlisted.doubtful_ids]
        return by_gpu, set(map(owners.of_device_id, unlisted.doubtful_ids)), doubtful_entries

    def _check_caught_up(self, pods: PodList, listed: list[Allocation], on_record: list[Allocation]) -> None:
        """A restarted kubelet lists only its static pods until it has heard from the API server, whatever runs."""
        has_heard = any(not self._static_pod.search(pod.name) for pod in pods.pods)
        if not (has_heard or {held.device_id for held in on_record} <= {held.device_id for held in listed}):
            raise ConnectionError("the kubelet lists none of the cluster's pods, as it does just after a restart")

    def _confirmed(self, record: GpuRecord, listed: list[Allocation]) -> list[Allocation]:
        now = self._clock.now()
        before = [held for held in record.allocations if held.container]
        # They were all confirmed at once.
        age = (now - before[0].confirmed_time.ToDatetime(UTC)).total_seconds() if before else 0
        if list(map(_holder, before)) == list(map(_holder, listed)) and 0 <= age < _RECONFIRM_SECONDS:
            return before
        for held in listed:
            held.confirmed_time.FromDatetime(now)
        return listed


def _holder(held: Allocation) -> tuple[str, ...]:
    return held.namespace, held.pod, held.pod_uid, held.container, held.device_id, held.resource, held.claim
