"""Takes a GPU out after 5 minutes of thermal slowdown, and returns it after 5 without."""

from agent_tools import run_agent, run_until_signalled
from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Condition
from deviceapi_client import Clientset, Controller, InformerFactory, ObjectKey, Result


def thermal_monitor(clientset: Clientset, informers: InformerFactory) -> Controller:
    gpus, informer = clientset.device_v1alpha1.gpus, informers.device_v1alpha1.gpus

    async def reconcile(key: ObjectKey) -> Result | None:
        if (gpu := informer.lister.get(key)) is None or (is_hot := gpu.status.vitals.thermal_slowdown) is None:
            return None
        hot = find_condition(await gpus.set_condition(key, Condition(type="Hot", status=str(is_hot))), "Hot")
        now = clientset.clock.now()
        if hot and (left := 300 - (now - (hot.last_transition_time or now)).total_seconds()) > 0:
            return Result(requeue_after=left)
        await gpus.set_condition(key, Condition(type="ThermalReady", status=str(not is_hot), reason="Slowdown"))
        return None

    return Controller(reconcile, informer)


async def main() -> None:
    async with Clientset(user_agent="thermal-monitor") as clientset, InformerFactory(clientset) as informers:
        await run_until_signalled(thermal_monitor(clientset, informers))


if __name__ == "__main__":
    run_agent(main())
