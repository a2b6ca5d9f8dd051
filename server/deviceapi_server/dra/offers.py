"""Decides which devices the ResourceSlices offer to the scheduler, and which of them are tainted."""

from collections.abc import Callable
from dataclasses import replace

from deviceapi.internal.fleet.mirrors import label_value
from deviceapi_server.dra.pools import Document, Listed, Pools
from deviceapi_server.node.model.claims import SLICE_SIZE
from deviceapi_server.node.model.devices import Device
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.view import NodeView

TAINT = "device.nvidia.com/out-of-service"
_MAX_DEVICES_WITH_TAINTS = 64


def why_out(listed: Listed, view: NodeView) -> str:
    """Returns why a device is out of service, or an empty string if it is in service."""
    if listed.device:
        return view.why_out(listed.device)
    return view.allocatable.auxiliaries[listed.type].problem if view.allocatable else "it is not known yet"


def why_unusable(listed: Listed, inventory: Inventory) -> str:
    """As `why_out`, for a claim that the scheduler has already given the device.

    After a change of sharing, a device is withheld until its earlier claims have ended. That is no fault of the device.
    """
    view = inventory.view
    device = listed.device
    if device and device.uuid in view.withheld:
        holders = inventory.records[device.gpu_uuid].allocations
        if all(held.claim and _is_of_this_layout(held.device_uuid, device) for held in holders):
            view = replace(view, withheld={})
    return why_out(listed, view)


def _is_of_this_layout(held_uuid: str, device: Device) -> bool:
    return held_uuid.startswith("MIG-") if device.mig_profile else held_uuid == device.uuid


def wanted_devices(pools: Pools, view: NodeView, taint_for: Callable[[Listed], str]) -> dict[str, list[Document]]:
    """Returns the devices to publish, by pool.

    A device that is out of service is left out, unless `taint_for` gives a reason to taint it with. Shares are
    always left out, since whatever tolerates a fault needs the device to itself.
    """
    gpus = []
    for listed in pools.gpus[:SLICE_SIZE]:
        if not why_out(listed, view):
            gpus.append(listed.document)
        elif len(pools.gpus) <= _MAX_DEVICES_WITH_TAINTS and (reason := taint_for(listed)):
            taint = {"key": TAINT, "value": label_value(reason), "effect": "NoSchedule"}
            gpus.append(listed.document | {"taints": [taint]})
    wanted = {pools.node: gpus}
    for share in pools.shares:
        in_its_pool = wanted.setdefault(share.pool, [])
        if not why_out(share, view):
            in_its_pool.append(share.document)
    for slots in pools.slots.values():
        if not why_out(slots[0], view):
            wanted[slots[0].pool] = [slot.document for slot in slots]
    return wanted
