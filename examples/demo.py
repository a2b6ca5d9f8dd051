"""The whole path: a fake node, a kubelet, an informer, a fault and its cure. Run it with `make demo`."""

import asyncio
import logging

from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import InformerFactory
from deviceapi_fake import FakeKubelet, FakeServer

FLAGS = ("--device-list-strategy=cdi-cri", "--gds-enabled", "--gdrcopy-enabled")


def step(title: str) -> None:
    print(f"\n{title}")


def show_gpu(gpu: Gpu) -> None:
    hardware = gpu.status.hardware
    print(f"   {hardware.index}  {gpu.metadata.name}  {hardware.product_name}  NUMA {hardware.numa_node}")


def show_readiness(old: Gpu, new: Gpu) -> None:
    before, ready = find_condition(old, "Ready"), find_condition(new, "Ready")
    if before and ready and before.status != ready.status:
        print(f"   informer: GPU {new.status.hardware.index} is now Ready={ready.status}")
        for fault in new.status.faults:
            print(f"             {fault.message}; recommended action {fault.recommended_action}")
            print(
                f"             held by {', '.join(f'{each.namespace}/{each.pod}' for each in new.status.allocations)}"
            )


def show_kubelet(kubelet: FakeKubelet) -> None:
    print(f"   kubelet:  {kubelet.allocatable()} of {len(kubelet.devices())} nvidia.com/gpu are healthy")


async def main() -> None:
    async with (
        FakeServer(*FLAGS, gpus=4) as server,
        server.kubelet() as kubelet,
        server.clientset() as clientset,
        InformerFactory(clientset) as informers,
    ):
        gpus = clientset.device_v1alpha1.gpus
        informers.device_v1alpha1.gpus.add_event_handler(on_update=show_readiness)
        await informers.wait_for_sync()

        step("1. The server runs on a simulated node, and has registered with a fake kubelet. The clientset lists:")
        for gpu in sorted((await gpus.list()).items, key=lambda gpu: gpu.status.hardware.index):
            show_gpu(gpu)
        show_kubelet(kubelet)

        step("2. The pod ml/trainer asks for one GPU, on a node with GDS and GDRCopy on. Its container gets:")
        admission = await kubelet.admit("trainer", namespace="ml")
        for name in admission.cdi_devices:
            print(f"   CDI device  {name}")
        for variable, value in admission.envs.items():
            print(f"   variable    {variable}={value}")

        step("3. That GPU reports Xid 48.")
        (held,) = admission.device_ids["nvidia.com/gpu"]
        await server.inject_xid(held, 48)
        await server.settle()
        show_kubelet(kubelet)

        step("4. Once it is mended, gpus.clear_fault() probes it and puts it back. Nothing restarts.")
        await gpus.clear_fault(held)
        await server.settle()
        show_kubelet(kubelet)


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)  # The server runs in this process, and would tell the same story.
    asyncio.run(main())
