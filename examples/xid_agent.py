"""Takes a GPU out of service after three Xid 31s in a minute, and evicts the pods on it and no others.

One Xid 31 is a bad memory access by a program. Several on one GPU point to the hardware. To put the GPU back:
device-ctl clear GPU --condition MemoryAccessReady
"""

from datetime import timedelta

from deviceapi.conditions import is_condition_false
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_client import Manager, Result, cluster

CONDITION = "MemoryAccessReady"
XID = 31
LIMIT = 3
WINDOW = timedelta(minutes=1)

manager = Manager("xid-agent")
gpus = manager.clientset.device_v1alpha1.gpus


async def drain(gpu: Gpu) -> None:
    await cluster.evict_holders(await manager.api_client(), gpu)


@manager.reconciler(Gpu)
async def guard(gpu: Gpu) -> Result | None:
    if not is_condition_false(gpu, CONDITION):
        times = (time for record in gpu.status.xids if record.code == XID for time in record.times)
        recent = sum(manager.clientset.clock.now() - time <= WINDOW for time in times)
        if recent < LIMIT:
            return None
        message = f"Xid {XID} {recent} times in a minute"
        verdict = Condition(type=CONDITION, status="False", reason="RepeatedXid", message=message)
        gpu = await gpus.set_condition(gpu.key, verdict)
    if not gpu.status.allocations:
        return None
    await drain(gpu)
    return Result(requeue_after=10)  # A disruption budget may have held an eviction back.


if __name__ == "__main__":
    manager.run()
