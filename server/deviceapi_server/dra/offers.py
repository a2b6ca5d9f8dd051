"""Decides which devices the ResourceSlices offer to the scheduler, and which of them are tainted."""

from collections.abc import Callable

from deviceapi.internal.fleet.mirrors import label_value
from deviceapi_server.dra.pools import SLOTS, Document, Listed, Pools
from deviceapi_server.node.model.view import NodeView

TAINT = "device.nvidia.com/out-of-service"
_MAX_DEVICES_WITH_TAINTS = 64


def why_out(listed: Listed, view: NodeView) -> str:
    """Returns why a device is out of service, or an empty string if it is in service."""
    if listed.device:
        return view.why_out(listed.device)
    return view.allocatable.auxiliaries[listed.type].problem if view.allocatable else "it is not known yet"


def wanted_devices(pools: Pools, view: NodeView, taint_for: Callable[[Listed], str]) -> dict[str, list[Document]]:
    """Returns the devices to publish, by pool.

    A device that is out of service is left out, unless `taint_for` gives a reason to taint it with.
    """
    gpus = []
    for listed in pools.gpus[:SLOTS]:
        if pools.by_name[listed.pool, listed.name] is not listed:
            continue  # The API server would reject the whole slice for a duplicate name.
        if not why_out(listed, view):
            gpus.append(listed.document)
        elif len(pools.gpus) <= _MAX_DEVICES_WITH_TAINTS and (reason := taint_for(listed)):
            taint = {"key": TAINT, "value": label_value(reason), "effect": "NoSchedule"}
            gpus.append(listed.document | {"taints": [taint]})
    wanted = {pools.node: gpus}
    for slots in pools.slots.values():
        if not why_out(slots[0], view):
            wanted[slots[0].pool] = [slot.document for slot in slots]
    return wanted
