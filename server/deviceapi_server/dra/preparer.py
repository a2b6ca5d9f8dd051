"""Handles the kubelet's Prepare calls, and drops the claims that end without an Unprepare.

Prepare checks each device against the node's own state, because the ResourceSlices can lag behind it.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from deviceapi.errors import ApiError, FailedPrecondition, NotFound
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.cluster.resource_claims import AllocationResult, get_claim
from deviceapi.internal.fleet.mirrors import label_value
from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import SHARE_INFIX, replica_of
from deviceapi.wire.device_v1alpha1 import PreparedClaim, PreparedDevice
from deviceapi.wire.dra_v1 import ClaimName, GrantedDevice
from deviceapi_server.dra.offers import why_unusable
from deviceapi_server.dra.pools import Listed, Pools
from deviceapi_server.dra.records import Records
from deviceapi_server.dra.resource_claim import ResourceClaim
from deviceapi_server.dra.specs import cdi_name
from deviceapi_server.dra.wiring import Wiring
from deviceapi_server.node.model.claims import key_of

log = logging.getLogger(__name__)

UNPREPARE_WAIT_SECONDS = 10.0
"""How long Prepare waits for a device's previous claim, whose Unprepare may arrive just afterwards.

Waiting is cheap, whereas a refusal delays the pod by a minute.
"""
_POLL_SECONDS = 0.1
_REQUEST_SECONDS = 10.0


class Preparer:
    """Grants a claim its devices if they exist, are in service and are not held by another claim."""

    def __init__(
        self,
        cluster: Cluster,
        wiring: Wiring,
        records: Records,
        pools: Callable[[], Pools],
        taint_for: Callable[[Listed], str],
    ) -> None:
        self._cluster = cluster
        self._wiring = wiring
        self._records = records
        self._pools = pools
        self._taint_for = taint_for
        self._stale_last_sweep: set[str] = set()

    async def prepare(self, name: ClaimName) -> list[GrantedDevice]:
        claim = await self._get(name.namespace, name.name)
        if claim.uid != name.uid:
            raise FailedPrecondition("the claim has been replaced by another of its name")
        if not claim.is_allocated:
            raise FailedPrecondition("the claim is not allocated")
        record = await self._wait_until_free(name, claim)
        if record.devices:
            await self._records.add(record)
        return [
            GrantedDevice(
                request_names=[result.main_request],
                pool_name=result.pool,
                device_name=result.device,
                cdi_device_ids=[cdi_name(claim.uid, result.device)],
            )
            for result in claim.results
        ]

    async def drop_stale_records(self) -> None:
        """Drops the records that were stale in two sweeps in a row.

        One sweep is not enough, because a force-deleted pod outlives its claim.
        """
        stale = {record.uid for record in list(self._records.by_uid.values()) if await self._is_stale(record)}
        for uid in stale & self._stale_last_sweep:
            await self._drop(uid)
        self._stale_last_sweep = stale

    async def refresh_pods(self) -> None:
        """Reads again which pods have each shared claim. The kubelet tells of none that joins by an init container."""
        for record in list(self._records.by_uid.values()):
            if not record.owner_uid and _holds_of(record):
                with contextlib.suppress(ApiError):
                    claim = await self._get(record.namespace, record.name)
                    if claim.uid == record.uid and claim.pods:
                        self._records.set_pods(record.uid, claim.pods)

    async def find_unrecorded_admins(self) -> None:
        """Finds the admin-access claims that the kubelet lists but that we have no record of.

        A monitoring pod that was prepared before a reboot, or by NVIDIA's driver, would otherwise count as every GPU's
        holder.
        """
        listed = self._wiring.holders.listed_claims
        if listed is None:
            return
        admins = self._records.unrecorded_admins & listed
        recorded = set(map(key_of, self._records.by_uid.values()))
        for key in {key for key, _ in listed - admins} - recorded:
            with contextlib.suppress(ApiError):
                claim = await self._get(*key.split("/"))
                admins |= {(key, result.device) for result in claim.results if result.admin_access}
        self._records.note_unrecorded_admins(admins)

    async def _wait_until_free(self, name: ClaimName, claim: ResourceClaim) -> PreparedClaim:
        """Returns the claim's record once no other claim or test holds its devices, or raises FailedPrecondition.

        Nothing is awaited between the last check and the return, so the result is still true for the caller.
        """
        while True:
            record = await self._wait_for_other_claims(name, claim)
            gpus = {device.gpu_uuid for device in record.devices if not device.admin_access}
            if gpus.isdisjoint(self._wiring.inventory.view.under_test):
                return record
            await self._wiring.stop_burn_ins(gpus, "a pod needs the GPU")

    async def _wait_for_other_claims(self, name: ClaimName, claim: ResourceClaim) -> PreparedClaim:
        clock = self._wiring.clock
        deadline = clock.monotonic() + UNPREPARE_WAIT_SECONDS
        record = self._checked_record(name, claim)
        while self._holders_of(record) and clock.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            record = self._checked_record(name, claim)
        if self._holders_of(record):
            await self._wiring.holders.refresh()
            for other in self._conflicting_records(record):
                if await self._is_stale(other, is_replaced=key_of(other) == key_of(record)):
                    await self._drop(other.uid)
            record = self._checked_record(name, claim)
            if holders := self._holders_of(record):
                raise FailedPrecondition(f"a device of the claim is still held by the claim {min(holders)}")
        return record

    def _checked_record(self, name: ClaimName, claim: ResourceClaim) -> PreparedClaim:
        """Builds the claim's record. Raises if a device is unknown, out of service or wrongly configured."""
        record = PreparedClaim(
            namespace=name.namespace, name=name.name, uid=name.uid, pods=claim.pods, boot_id=self._wiring.boot_id
        )
        record.owner_uid = claim.owner_uid
        for result in claim.results:
            listed = self._pools().find(result.pool, result.device)
            if listed is None:
                raise FailedPrecondition(
                    f"this node has no device {quote(result.device)} in the pool {quote(result.pool)}"
                )
            interval = claim.time_slice_interval(result, listed.whole_type)
            self._check_in_service(claim, result, listed)
            prepared = PreparedDevice(pool=result.pool, name=result.device, admin_access=result.admin_access)
            prepared.time_slice_interval = interval
            if listed.device:
                prepared.uuid = listed.device.uuid
                prepared.gpu_uuid = listed.device.gpu_uuid
            record.devices.append(prepared)
        return record

    def _check_in_service(self, claim: ResourceClaim, result: AllocationResult, listed: Listed) -> None:
        inventory = self._wiring.inventory
        if listed.device and inventory.records[listed.device.gpu_uuid].releases:
            raise FailedPrecondition(f"{result.device} is out of service: the driver is released for it")
        if (
            listed.device
            and not result.admin_access
            and (why := inventory.records[listed.device.gpu_uuid].why_stuck_in_a_test)
        ):
            raise FailedPrecondition(f"{result.device} is out of service: {why}")
        why = why_unusable(listed, inventory)
        if why and not (result.admin_access and listed.device):
            reason = self._taint_for(listed)
            if not (reason and claim.tolerates(result, label_value(reason))):
                raise FailedPrecondition(f"{result.device} is out of service: {why}")

    def _conflicting_records(self, record: PreparedClaim) -> list[PreparedClaim]:
        others = (other for other in self._records.by_uid.values() if other.uid != record.uid)
        return [other for other in others if any(_is_in_the_way(*hold, record) for hold in _holds_of(other))]

    def _holders_of(self, record: PreparedClaim) -> set[str]:
        """Returns the other claims that hold this claim's devices, unless both have only a share.

        That includes claims that the kubelet lists and we have no record of, such as those that NVIDIA's driver
        prepared.
        """
        gpus = self._wiring.inventory.records
        listed = {
            held.claim
            for uuid in {device.gpu_uuid for device in record.devices if device.gpu_uuid}
            for held in gpus[uuid].allocations
            if held.claim and _is_in_the_way(held.device_uuid, bool(replica_of(held)), record)
        }
        return (listed - {key_of(record)}) | set(map(key_of, self._conflicting_records(record)))

    async def _is_stale(self, record: PreparedClaim, *, is_replaced: bool = False) -> bool:
        """Returns whether a recorded claim has ended. Both the kubelet and the cluster must say so."""
        listed = self._wiring.holders.listed_claims
        # A new claim of the same name may have other GPUs but the same slot, so compare slots only if there is no GPU.
        names = [device.name for device in record.devices if device.uuid] or [device.name for device in record.devices]
        if listed is None or (any((key_of(record), name) in listed for name in names) and not is_replaced):
            return False
        with contextlib.suppress(ApiError):
            try:
                claim = await self._get(record.namespace, record.name)
            except NotFound:
                return True
            devices = {(device.pool, device.device) for device in claim.results}
            return claim.uid != record.uid or devices.isdisjoint(
                (device.pool, device.name) for device in record.devices
            )
        return False

    async def _drop(self, uid: str) -> None:
        if record := self._records.by_uid.get(uid):
            log.warning("The claim %s ended without an Unprepare call, so its devices are freed", key_of(record))
            await self._records.remove(uid)

    async def _get(self, namespace: str, name: str) -> ResourceClaim:
        return ResourceClaim(await get_claim(self._cluster, namespace, name, timeout=_REQUEST_SECONDS))


def _holds_of(record: PreparedClaim) -> set[tuple[str, bool]]:
    """Returns the UUID of each device that a claim holds, and whether it holds only a share of it."""
    held = (device for device in record.devices if device.uuid and not device.admin_access)
    return {(device.uuid, SHARE_INFIX in device.name) for device in held}


def _is_in_the_way(uuid: str, is_share: bool, record: PreparedClaim) -> bool:
    """Returns whether another claim's hold on a device conflicts with this claim."""
    return any(wanted == uuid and not (is_share and wants_a_share) for wanted, wants_a_share in _holds_of(record))
