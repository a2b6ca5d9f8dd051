"""An informer-driven reconciler: keeps a label on each GPU that says whether it is in service."""

import asyncio
import contextlib

from deviceapi.conditions import is_condition_false
from deviceapi_client import Clientset, Controller, InformerFactory, ObjectKey

LABEL = "example.com/state"


def labeller(clientset: Clientset, informers: InformerFactory) -> Controller:
    gpus, informer = clientset.device_v1alpha1.gpus, informers.device_v1alpha1.gpus

    async def reconcile(key: ObjectKey) -> None:
        if (gpu := informer.lister.get(key)) is None:
            return
        state = "out-of-service" if is_condition_false(gpu, "Ready") else "in-service"
        if gpu.metadata.labels.get(LABEL) != state:
            await gpus.patch(key, {"metadata": {"labels": {LABEL: state}}})

    return Controller(reconcile, informer)


async def main() -> None:
    async with Clientset() as clientset, InformerFactory(clientset) as informers:
        await labeller(clientset, informers).run()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
