"""Makes sure that nobody uses a GPU, before it is released or tested."""

from collections.abc import Awaitable, Callable, Sequence

from deviceapi.errors import FailedPrecondition
from deviceapi.wire.device_v1alpha1 import Allocation
from deviceapi_server.node.holders.tracker import HolderTracker
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.mps_groups import mps_group_of


class MpsServers:
    """An MPS server outlives its clients, and keeps all of its GPUs open."""

    def __init__(self, inventory: Inventory, holders: HolderTracker, stop: Callable[[str], Awaitable[None]]) -> None:
        self._inventory = inventory
        self._holders = holders
        self._stop = stop

    def gpus_beside(self, uuid: str) -> set[str]:
        """Returns the GPUs of this one's server, itself included, or none if MPS does not share it."""
        return {each.gpu.uuid for each in mps_group_of(self._inventory.view.allocatable, uuid)}

    async def step_aside(self, uuid: str) -> None:
        """Stops the GPU's server if it is idle. The control daemon starts another on demand."""
        if group := mps_group_of(self._inventory.view.allocatable, uuid):
            await self._holders.refresh()
            check_idle(self._inventory.records[uuid], ())
            self.check_idle(uuid)
            await self._stop(group[0].resource)

    def check_idle(self, uuid: str) -> None:
        peers = self.gpus_beside(uuid)
        records = [record for record in self._inventory.records.values() if record.uuid in peers]
        if holders := sorted({_holder(held) for record in records for held in record.allocations}):
            raise FailedPrecondition(f"{uuid} is open in the MPS server of {', '.join(holders)}")


def check_idle(record: GpuRecord, processes: Sequence[int] | None) -> None:
    """Each refusal states only the obstacle. The client adds the advice, since repair never forces one."""
    if not record.allocations_known:
        raise FailedPrecondition(f"the kubelet has not said who holds {record.uuid}")
    if record.allocations:
        holders = sorted(set(map(_holder, record.allocations)))
        raise FailedPrecondition(f"{record.uuid} is held by {', '.join(holders)}")
    if record.running_burn_in is not None:
        raise FailedPrecondition(f"{record.uuid} is in use by a burn-in")
    # A faulty GPU often cannot answer, and is what a release is for.
    if processes is None and not record.faults:
        raise FailedPrecondition(f"the driver has not said what runs on {record.uuid}")
    if processes:
        raise FailedPrecondition(f"{record.uuid} is in use by the host's process {', '.join(map(str, processes))}")


def _holder(held: Allocation) -> str:
    if held.pod:
        return f"{held.namespace}/{held.pod}"
    if held.claim:
        return f"the claim {held.claim}"
    return (
        f"the init container {held.container} of the pod with UID {held.pod_uid}" if held.pod_uid else "a starting pod"
    )
