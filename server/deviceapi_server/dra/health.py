"""Builds the device health report, which the kubelet copies into the status of the pods that use the devices."""

from collections.abc import Iterable
from datetime import datetime

from deviceapi.wire.device_v1alpha1 import PreparedClaim
from deviceapi.wire.dra_v1 import HealthList
from deviceapi_server.dra.offers import why_unusable
from deviceapi_server.dra.pools import Pools
from deviceapi_server.node.model.inventory import Inventory

_UNKNOWN, _HEALTHY, _UNHEALTHY = range(3)
_VALID_SECONDS = 30
_MESSAGE_LENGTH = 1024


def health_of(pools: Pools, inventory: Inventory, claims: Iterable[PreparedClaim], now: datetime) -> HealthList:
    """Returns the health of every GPU and MIG device, and of the shares and auxiliary slots that are claimed."""
    names = {(gpu.pool, gpu.name) for gpu in pools.gpus}
    names |= {(device.pool, device.name) for claim in claims for device in claim.devices}
    health = HealthList()
    for pool, name in sorted(names):
        entry = health.devices.add(
            device={"pool_name": pool, "device_name": name}, last_updated_time=int(now.timestamp())
        )
        listed = pools.find(pool, name)
        record = inventory.records.get(listed.device.gpu_uuid) if listed and listed.device else None
        why = why_unusable(listed, inventory) if listed else "it is no longer offered"
        if why:
            entry.health = _UNHEALTHY
            entry.message = why[:_MESSAGE_LENGTH]
        elif record and record.unmonitored:
            entry.health = _UNKNOWN
            entry.message = record.unmonitored.message[:_MESSAGE_LENGTH]
        else:
            entry.health = _HEALTHY
        entry.health_check_timeout_seconds = _VALID_SECONDS
    return health
