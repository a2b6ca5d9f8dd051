"""Takes a GPU out of service after three Xid 31s in a minute, and evicts the pods on it and no others.

One Xid 31 is a program's bad memory access. Several on one GPU point to the hardware. To put the GPU back:
device-ctl clear GPU --condition MemoryAccessReady
"""

from datetime import timedelta

from agent_tools import Drain, core_api, evicting_through, run_agent, run_until_signalled
from deviceapi.conditions import is_condition_false
from deviceapi.v1alpha1 import Condition
from deviceapi_client import Clientset, Controller, InformerFactory, ObjectKey, Result

CONDITION = "MemoryAccessReady"
XID, LIMIT, WINDOW = 31, 3, timedelta(minutes=1)


def xid_guard(clientset: Clientset, informers: InformerFactory, drain: Drain) -> Controller:
    gpus, informer = clientset.device_v1alpha1.gpus, informers.device_v1alpha1.gpus

    async def reconcile(key: ObjectKey) -> Result | None:
        if (gpu := informer.lister.get(key)) is None:
            return None
        if not is_condition_false(gpu, CONDITION):
            times = (time for record in gpu.status.xids if record.code == XID for time in record.times)
            if (recent := sum(clientset.clock.now() - time <= WINDOW for time in times)) < LIMIT:
                return None
            message = f"Xid {XID} {recent} times in a minute"
            gpu = await gpus.set_condition(
                key, Condition(type=CONDITION, status="False", reason="RepeatedXid", message=message)
            )
        if not gpu.status.allocations:
            return None
        await drain(gpu)
        return Result(requeue_after=10)  # A disruption budget may have held an eviction back.

    return Controller(reconcile, informer)


async def main() -> None:
    async with (
        core_api() as core,
        Clientset(user_agent="xid-agent") as clientset,
        InformerFactory(clientset) as informers,
    ):
        await run_until_signalled(xid_guard(clientset, informers, evicting_through(core)))


if __name__ == "__main__":
    run_agent(main())
