"""Tests each GPU before it enters service, and again after each reboot or reset.

Run the server with --readiness-gates BurnInReady. COMMAND gets the GPU in $GPU_UUID and $CUDA_VISIBLE_DEVICES. To test
a failed GPU again: device-ctl clear GPU --condition BurnInReady
"""

import argparse
import logging

from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_client import Manager, retry_on_conflict, run_command

log = logging.getLogger("burn-in")

GATE = "BurnInReady"

manager = Manager("burn-in")
gpus = manager.clientset.device_v1alpha1.gpus
command: list[str] = []


async def passes(uuid: str) -> bool:
    return await run_command(command, GPU_UUID=uuid, CUDA_VISIBLE_DEVICES=uuid) == 0


@manager.reconciler(Gpu, field_selector="status.discovered=true", workers=16, timeout=3600)
async def burn_in(tested: Gpu) -> None:
    before = tested.status
    if find_condition(tested, GATE) or before.faults or before.releases:
        return
    # A job was already running when the gate was turned on. Leave it alone.
    if before.allocations or not before.allocations_known:
        return
    passed = await passes(tested.metadata.name)
    log.info("%s %s", tested.key, "passed" if passed else "failed")
    verdict = Condition(type=GATE, status="True" if passed else "False", reason="Passed" if passed else "Failed")

    async def record() -> None:
        # Discard a result from before a reset or reboot. That has already queued a new test.
        gpu = await gpus.get(tested.key)
        if (gpu.status.boot_id, gpu.status.last_reset_time) == (before.boot_id, before.last_reset_time):
            await gpus.set_condition(gpu.key, verdict, resource_version=gpu.metadata.resource_version)

    await retry_on_conflict(record)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="after --; exits 0 if the GPU is good")
    command += parser.parse_args().command
    manager.run()
