"""Follows a GPU's recommended action where it is COMPONENT_RESET: drain, release the driver, reset, return.

COMMAND gets the GPU in $GPU_UUID, as in: -- sh -c 'nvidia-smi --gpu-reset -i "$GPU_UUID"'. Beside burn_in_agent.py the
GPU is also tested before it returns, because a reset closes its gate. A reset is tried once. To try again:
device-ctl clear GPU --condition RepairReady
"""

import argparse
import logging

from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_client import Manager, Result, cluster, run_command

log = logging.getLogger("repair")

CONDITION = "RepairReady"
RESET_SECONDS = 300

manager = Manager("repair")
gpus = manager.clientset.device_v1alpha1.gpus
command: list[str] = []


async def drain(gpu: Gpu) -> None:
    async with cluster.connect() as api:
        await cluster.evict_holders(api, gpu)


async def resets(uuid: str) -> bool:
    return await run_command(command, GPU_UUID=uuid) == 0


async def mark(gpu: Gpu, reason: str, message: str) -> None:
    await gpus.set_condition(gpu.key, Condition(type=CONDITION, status="False", reason=reason, message=message))


@manager.reconciler(Gpu, timeout=RESET_SECONDS)
async def repair(gpu: Gpu) -> Result | None:
    status, progress = gpu.status, find_condition(gpu, CONDITION)
    if status.releases:
        return None
    if not status.faults:
        if progress:
            await gpus.remove_condition(gpu.key, CONDITION)
        return None
    if status.recommended_action != "COMPONENT_RESET" or (progress and progress.reason == "ResetTried"):
        return None
    if not progress:  # A fault in one MIG device leaves the others in service, and they must be drained too.
        await mark(gpu, "Draining", "its pods are evicted, so that it can be reset")
    if status.allocations or not status.allocations_known:
        await drain(gpu)
        return Result(requeue_after=10)

    async with gpus.released(gpu.key, timeout=RESET_SECONDS) as release:
        await mark(gpu, "ResetTried", "it has been reset once; if it stays faulty, it needs an operator")
        if await resets(gpu.metadata.name):
            release.report_reset()
    log.info("%s is %s after its reset", gpu.key, "still faulty" if release.gpu.status.faults else "cured")
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="after --; exits 0 if the GPU was reset")
    command += parser.parse_args().command
    manager.run()
