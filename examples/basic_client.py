"""Lists the GPUs, takes one out of service, and puts it back."""

import asyncio
import sys

from deviceapi.conditions import is_condition_true
from deviceapi.errors import ApiError
from deviceapi.v1alpha1 import Condition
from deviceapi_client import Clientset


async def main() -> None:
    async with Clientset() as clientset:
        gpus = clientset.device_v1alpha1.gpus
        listed = await gpus.list()
        for gpu in listed.items:
            print(gpu.metadata.name, gpu.status.hardware.product_name, is_condition_true(gpu, "Ready"))

        name = listed.items[0].metadata.name
        gpu = await gpus.set_condition(name, Condition(type="ExampleReady", status="False", reason="JustTrying"))
        print("with ExampleReady=False, ready:", is_condition_true(gpu, "Ready"))
        gpu = await gpus.remove_condition(name, "ExampleReady")
        print("without it, ready:", is_condition_true(gpu, "Ready"))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except ApiError as error:
        sys.exit(str(error))
