"""An informer-driven reconciler: keeps a label on each GPU that says whether it is in service."""

from deviceapi.conditions import is_condition_false
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Manager

LABEL = "example.com/state"

manager = Manager("labeller")


@manager.reconciler(Gpu)
async def label(gpu: Gpu) -> None:
    state = "out-of-service" if is_condition_false(gpu, "Ready") else "in-service"
    if gpu.metadata.labels.get(LABEL) != state:
        await manager.clientset.device_v1alpha1.gpus.patch(gpu.key, {"metadata": {"labels": {LABEL: state}}})


if __name__ == "__main__":
    manager.run()
