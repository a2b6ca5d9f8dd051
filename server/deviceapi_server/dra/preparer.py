"""Prepare, which judges from the node since the slices lag, and the end of claims that get no Unprepare."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from deviceapi.errors import ApiError, FailedPrecondition, NotFound
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.mirrors import label_value
from deviceapi.internal.runtime.text import quote
from deviceapi.wire.device_v1alpha1 import PreparedClaim, PreparedDevice
from deviceapi.wire.dra_v1 import ClaimName, GrantedDevice
from deviceapi_server.dra.offers import why_out
from deviceapi_server.dra.pools import Listed, Pools
from deviceapi_server.dra.records import Records
from deviceapi_server.dra.resource_claim import ResourceClaim, Result
from deviceapi_server.dra.specs import cdi_name
from deviceapi_server.dra.wiring import Wiring
from deviceapi_server.node.model.claims import key_of

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 10.0
"""For a device's last holder, whose Unprepare may come just after the next Prepare. A refusal costs a pod a minute."""
_LOOK_SECONDS = 0.1
_ANSWER_SECONDS = 10.0


class Preparer:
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
        self._suspects: set[str] = set()

    async def prepare(self, name: ClaimName) -> list[GrantedDevice]:
        claim = await self._get(name.namespace, name.name)
        if claim.uid != name.uid:
            raise FailedPrecondition("the claim has been replaced by another of its name")
        if not claim.is_allocated:
            raise FailedPrecondition("the claim is not allocated")
        record = await self._once_free(name, claim)
        if record.devices:
            await self._records.add(record)
        return [
            GrantedDevice(
                request_names=[each.main_request],
                pool_name=each.pool,
                device_name=each.device,
                cdi_device_ids=[cdi_name(claim.uid, each.device)],
            )
            for each in claim.results
        ]

    async def drop_stale_records(self) -> None:
        """Each must be found stale twice running, since a pod that is deleted by force outlives its claim."""
        stale = {each.uid for each in list(self._records.by_uid.values()) if await self._is_stale(each)}
        for uid in stale & self._suspects:
            await self._drop(uid)
        self._suspects = stale

    async def find_unrecorded_admins(self) -> None:
        """A monitor that was prepared before a reboot, or by NVIDIA's driver, must not count as every GPU's holder."""
        listed = self._wiring.holders.listed_claims
        if listed is None:
            return
        admins = self._records.unrecorded_admins & listed
        for key in {key for key, _ in listed - admins} - set(map(key_of, self._records.by_uid.values())):
            with contextlib.suppress(ApiError):
                claim = await self._get(*key.split("/"))
                admins |= {(key, each.device) for each in claim.results if each.admin_access}
        self._records.note_unrecorded_admins(admins)

    async def _once_free(self, name: ClaimName, claim: ResourceClaim) -> PreparedClaim:
        """Nothing is awaited between its last judgement and its return."""
        clock = self._wiring.clock
        deadline = clock.monotonic() + PATIENCE_SECONDS
        while self._holders_of(record := self._judge(name, claim)) and clock.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)
        if self._holders_of(record):
            await self._wiring.holders.refresh()
            for other in self._in_the_way_of(record):
                if await self._is_stale(other, is_replaced=key_of(other) == key_of(record)):
                    await self._drop(other.uid)
            if holders := self._holders_of(record := self._judge(name, claim)):
                raise FailedPrecondition(f"a device of the claim is still held by the claim {min(holders)}")
        return record

    def _judge(self, name: ClaimName, claim: ResourceClaim) -> PreparedClaim:
        record = PreparedClaim(
            namespace=name.namespace, name=name.name, uid=name.uid, pods=claim.pods, boot_id=self._wiring.boot_id
        )
        for result in claim.results:
            listed = self._pools().by_name.get((result.pool, result.device))
            if listed is None:
                raise FailedPrecondition(
                    f"this node has no device {quote(result.device)} in the pool {quote(result.pool)}"
                )
            claim.check_config(result, listed.type)
            self._check_in_service(claim, result, listed)
            prepared = PreparedDevice(pool=result.pool, name=result.device, admin_access=result.admin_access)
            if listed.device:
                prepared.uuid = listed.device.uuid
                prepared.gpu_uuid = listed.device.gpu_uuid
            record.devices.append(prepared)
        return record

    def _check_in_service(self, claim: ResourceClaim, result: Result, listed: Listed) -> None:
        inventory = self._wiring.inventory
        if listed.device and inventory.records[listed.device.gpu_uuid].releases:
            raise FailedPrecondition(f"{result.device} is out of service: the driver is released for it")
        why = why_out(listed, inventory.view)
        if why and not (result.admin_access and listed.device):
            reason = self._taint_for(listed)
            if not (reason and claim.tolerates(result, label_value(reason))):
                raise FailedPrecondition(f"{result.device} is out of service: {why}")

    def _in_the_way_of(self, record: PreparedClaim) -> list[PreparedClaim]:
        others = (each for each in self._records.by_uid.values() if each.uid != record.uid)
        return [each for each in others if _held_by(each) & _held_by(record)]

    def _holders_of(self, record: PreparedClaim) -> set[str]:
        """Also claims that the kubelet lists and we have no record of, such as those that NVIDIA's driver prepared."""
        gpus = self._wiring.inventory.records
        wanted = _held_by(record)
        listed = {
            held.claim
            for uuid in {each.gpu_uuid for each in record.devices if each.gpu_uuid}
            for held in gpus[uuid].allocations
            if held.claim and held.device_uuid in wanted
        }
        return (listed - {key_of(record)}) | set(map(key_of, self._in_the_way_of(record)))

    async def _is_stale(self, record: PreparedClaim, *, is_replaced: bool = False) -> bool:
        """Only if the kubelet and the cluster both say so."""
        listed = self._wiring.holders.listed_claims
        # A namesake may have other devices, though any two may have had the same slot.
        names = [each.name for each in record.devices if each.uuid] or [each.name for each in record.devices]
        if listed is None or (any((key_of(record), name) in listed for name in names) and not is_replaced):
            return False
        with contextlib.suppress(ApiError):
            try:
                claim = await self._get(record.namespace, record.name)
            except NotFound:
                return True
            devices = {(each.pool, each.device) for each in claim.results}
            return claim.uid != record.uid or devices.isdisjoint((each.pool, each.name) for each in record.devices)
        return False

    async def _drop(self, uid: str) -> None:
        if record := self._records.by_uid.get(uid):
            log.warning("The claim %s has ended with no Unprepare, and holds its devices no more", key_of(record))
            await self._records.remove(uid)

    async def _get(self, namespace: str, name: str) -> ResourceClaim:
        path = f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}"
        return ResourceClaim(await self._cluster.get(path, timeout=_ANSWER_SECONDS))


def _held_by(record: PreparedClaim) -> set[str]:
    return {each.uuid for each in record.devices if each.uuid and not each.admin_access}
