"""Tests each GPU before it enters service, and again after each reboot or reset.

Run the server with --readiness-gates BurnInReady. COMMAND gets the GPU in $GPU_UUID and $CUDA_VISIBLE_DEVICES. To test
a failed GPU again: device-ctl clear GPU --condition BurnInReady
"""

import argparse
import logging
from collections.abc import Awaitable, Callable

from agent_tools import run_agent, run_until_signalled, succeeds
from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_client import Clientset, Controller, InformerFactory, ObjectKey, retry_on_conflict

log = logging.getLogger("burn-in")

GATE = "BurnInReady"


def awaits_test(gpu: Gpu) -> bool:
    status = gpu.status
    return status.discovered and not (find_condition(gpu, GATE) or status.faults or status.releases)


def burn_in(clientset: Clientset, informers: InformerFactory, passes: Callable[[str], Awaitable[bool]]) -> Controller:
    gpus, informer = clientset.device_v1alpha1.gpus, informers.device_v1alpha1.gpus

    async def reconcile(key: ObjectKey) -> None:
        if (tested := informer.lister.get(key)) is None or not awaits_test(tested):
            return
        passed = await passes(key.name)
        log.info("%s %s", key, "passed" if passed else "failed")
        verdict = Condition(type=GATE, status=str(passed), reason="Passed" if passed else "Failed")

        async def record() -> None:
            # A verdict from before a reset says nothing of the GPU after it, and the reset has queued a new test.
            gpu = await gpus.get(key)
            if (gpu.status.boot_id, gpu.status.last_reset_time) == (
                tested.status.boot_id,
                tested.status.last_reset_time,
            ):
                await gpus.set_condition(key, verdict, resource_version=gpu.metadata.resource_version)

        await retry_on_conflict(record)

    return Controller(reconcile, informer, workers=16, timeout=3600)


async def main(command: list[str]) -> None:
    async def passes(uuid: str) -> bool:
        return await succeeds(command, {"GPU_UUID": uuid, "CUDA_VISIBLE_DEVICES": uuid})

    async with Clientset(user_agent="burn-in") as clientset, InformerFactory(clientset) as informers:
        await run_until_signalled(burn_in(clientset, informers, passes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="after --; exits 0 if the GPU is good")
    run_agent(main(parser.parse_args().command))
