"""The binding of the GpuNode kind. Clients may write conditions of their own, and nothing else."""

from deviceapi.errors import Invalid
from deviceapi.internal.vocabulary import OUR_PREFIX, is_check
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import Condition, GpuNode, GpuNodeStatus, GpuRequest
from deviceapi_server.api import conditions
from deviceapi_server.api.objects import Objects
from deviceapi_server.generated.device_v1alpha1 import GpuNodeBinding
from deviceapi_server.node.kinds import condition_limits
from deviceapi_server.node.kinds.requests import Requests
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.node_conditions import clients_conditions


class GpuNodeRules(GpuNodeBinding):
    """Keeps clients from changing the server's part of the GpuNode."""

    def __init__(self, inventory: Inventory, gpu_nodes: Objects) -> None:
        self._inventory = inventory
        self._requests = Requests(gpu_nodes, self)

    def admit_update(self, current: GpuNode, proposed: GpuNode, *, blind: bool) -> None:
        new = GpuNodeStatus()
        new.CopyFrom(current.status)
        given = clients_conditions(proposed.status)
        if not blind:  # A writer that names no version has not seen the others' conditions, so may not erase them.
            dropped = {each.type for each in clients_conditions(new)} - {each.type for each in given}
            conditions.remove(new.conditions, *dropped)
        for condition in given:
            conditions.put(new.conditions, condition)
        condition_limits.check_counts(clients_conditions(current.status), clients_conditions(new))
        self._inventory.sum_up_node(new)
        proposed.status.CopyFrom(new)

    def admit_condition(self, current: GpuNode, type: str) -> None:
        if is_check(type):
            raise Invalid(
                f"on a GpuNode, Ready and the types under {OUR_PREFIX} belong to the server. To take the node's GPUs "
                "out of service, set a condition of your own whose type ends in Ready, such as PowerReady, to False"
            )

    def has_room_for(self, current: GpuNode, condition: Condition) -> bool:
        return condition_limits.is_reserved(condition, ())

    async def obey(self, key: ObjectKey, resource_version: str, input: GpuRequest) -> GpuNode:
        return await self._requests.obey(key, resource_version, input)
