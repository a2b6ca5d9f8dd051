"""Walks through a GPU fault on a fake node: the job's notice, the reset and the event history. Run `make demo`."""

import asyncio
import logging
import os
import queue

from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import InformerFactory
from deviceapi_client.job import Problem, this_pod
from deviceapi_fake import FakeKubelet, FakeServer


def step(title: str) -> None:
    print(f"\n{title}")


def show_readiness(old: Gpu, new: Gpu) -> None:
    before = find_condition(old, "Ready")
    ready = find_condition(new, "Ready")
    if before and ready and (before.status == "False") != (ready.status == "False"):
        holders = "".join(f", held by {held.namespace}/{held.pod}" for held in new.status.allocations)
        print(f"   informer: GPU {new.status.hardware.index} is now Ready={ready.status}{holders}")


def show_kubelet(kubelet: FakeKubelet) -> None:
    print(f"   kubelet:  {kubelet.allocatable()} of {len(kubelet.devices())} nvidia.com/gpu are healthy")


def as_a_job() -> Problem:
    """Waits for a problem with the pod's GPU, as a training script would while it works."""
    problems = queue.SimpleQueue[Problem]()
    with this_pod().on_unhealthy(problems.put):
        return problems.get(timeout=30)


async def main() -> None:
    async with (
        FakeServer("--gds-enabled", "--gdrcopy-enabled", gpus=4) as server,
        server.kubelet() as kubelet,
        server.clientset(user_agent="demo") as clientset,
        InformerFactory(clientset) as informers,
    ):
        gpus = clientset.device_v1alpha1.gpus
        informers.device_v1alpha1.gpus.add_event_handler(on_update=show_readiness)
        await informers.wait_for_sync()

        step("1. On a simulated node of four H100s, the pod ml/trainer asks for a GPU. Its container gets:")
        admission = await kubelet.admit("trainer", namespace="ml")
        for variable, value in sorted(admission.envs.items()):
            print(f"   {variable}={value}")
        os.environ.update(admission.envs, NVIDIA_DEVICE_API_TARGET=server.target)
        job = asyncio.create_task(asyncio.to_thread(as_a_job))

        step("2. That GPU reports Xid 48. No new pod can have it, and the job is told.")
        (held,) = admission.device_ids["nvidia.com/gpu"]
        await server.inject_xid(held, 48)
        await server.settle()
        show_kubelet(kubelet)
        problem = await job
        print(f"   job:      {problem.message}; recommended action {problem.recommended_action}")

        step("3. The job ends, the server lets go of the driver, and the GPU is reset. Nothing restarts.")
        await kubelet.end("trainer", namespace="ml")
        async with gpus.released(held) as release:
            await server.reset_gpu(held)  # On a real node: nvidia-smi --gpu-reset
            release.report_reset()
        await server.settle()
        show_kubelet(kubelet)

        step("4. The node remembers, across reboots too:")
        for event in await gpus.events(held):
            print(f"   {event.severity:<9} {event.reason:<13} {event.message}")


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)  # The server runs in this process, and its log would repeat the output.
    asyncio.run(main())
