"""Takes a GPU out after 5 minutes of thermal slowdown, and returns it after 5 without."""

from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_client import Manager

manager = Manager("thermal-monitor")
gpus = manager.clientset.device_v1alpha1.gpus


@manager.reconciler(Gpu)
async def judge(gpu: Gpu) -> None:
    is_hot = gpu.status.vitals.thermal_slowdown
    if await manager.has_lasted(gpu, "Hot", is_hot, 300):
        verdict = Condition(type="ThermalReady", status="False" if is_hot else "True", reason="Slowdown")
        await gpus.set_condition(gpu.key, verdict)


if __name__ == "__main__":
    manager.run()
