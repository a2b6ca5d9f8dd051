"""What the scheduler may have now."""

from collections.abc import Callable

from deviceapi.internal.fleet.mirrors import label_value
from deviceapi_server.dra.pools import SLOTS, Document, Listed, Pools
from deviceapi_server.node.model.view import NodeView

TAINT = "device.nvidia.com/out-of-service"
_MOST_WITH_A_TAINT = 64


def why_out(listed: Listed, view: NodeView) -> str:
    if listed.device:
        return view.why_out(listed.device)
    return view.allocatable.auxiliaries[listed.type].problem if view.allocatable else "it is not known yet"


def wanted_devices(pools: Pools, view: NodeView, taint_for: Callable[[Listed], str]) -> dict[str, list[Document]]:
    """By pool. A device that is out of service is left out, unless `taint_for` gives a reason to taint it with."""
    gpus = []
    # One name twice would have the whole slice refused.
    for each in (each for each in pools.gpus[:SLOTS] if pools.by_name[each.pool, each.name] is each):
        if not why_out(each, view):
            gpus.append(each.document)
        elif len(pools.gpus) <= _MOST_WITH_A_TAINT and (reason := taint_for(each)):
            gpus.append(
                each.document | {"taints": [{"key": TAINT, "value": label_value(reason), "effect": "NoSchedule"}]}
            )
    slots = (slots for slots in pools.slots.values() if not why_out(slots[0], view))
    return {pools.node: gpus} | {each[0].pool: [slot.document for slot in each] for each in slots}
