"""Follows a GPU's recommended action where it is COMPONENT_RESET: drain, release the driver, reset, return.

COMMAND gets the GPU in $GPU_UUID, as in: -- sh -c 'nvidia-smi --gpu-reset -i "$GPU_UUID"'. Beside burn_in_agent.py the
GPU is also tested before it returns, because a reset closes its gate. A reset is tried once. To try again:
device-ctl clear GPU --condition RepairReady
"""

import argparse
import logging
from collections.abc import Awaitable, Callable

from agent_tools import Drain, core_api, evicting_through, run_agent, run_until_signalled, succeeds
from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Condition
from deviceapi_client import Clientset, Controller, InformerFactory, ObjectKey, Result

log = logging.getLogger("repair")

CONDITION = "RepairReady"
RESET_SECONDS = 300


def repairer(
    clientset: Clientset, informers: InformerFactory, drain: Drain, resets: Callable[[str], Awaitable[bool]]
) -> Controller:
    gpus, informer = clientset.device_v1alpha1.gpus, informers.device_v1alpha1.gpus

    async def mark(key: ObjectKey, reason: str, message: str) -> None:
        await gpus.set_condition(key, Condition(type=CONDITION, status="False", reason=reason, message=message))

    async def reconcile(key: ObjectKey) -> Result | None:
        if (gpu := informer.lister.get(key)) is None or gpu.status.releases:
            return None
        status, progress = gpu.status, find_condition(gpu, CONDITION)
        if not status.faults:
            if progress:
                await gpus.remove_condition(key, CONDITION)
            return None
        if status.recommended_action != "COMPONENT_RESET" or (progress and progress.reason == "ResetTried"):
            return None
        if not progress:  # A fault in one MIG device leaves the others in service, and they must be drained too.
            await mark(key, "Draining", "its pods are evicted, so that it can be reset")
        if status.allocations or not status.allocations_known:
            await drain(gpu)
            return Result(requeue_after=10)

        async with gpus.released(key, timeout=RESET_SECONDS) as release:
            await mark(key, "ResetTried", "it has been reset once; if it stays faulty, it needs an operator")
            if await resets(key.name):
                release.report_reset()
        log.info("%s is %s after its reset", key, "still faulty" if release.gpu.status.faults else "cured")
        return None

    return Controller(reconcile, informer, timeout=RESET_SECONDS)


async def main(command: list[str]) -> None:
    async def resets(uuid: str) -> bool:
        return await succeeds(command, {"GPU_UUID": uuid})

    async with core_api() as core, Clientset(user_agent="repair") as clientset, InformerFactory(clientset) as informers:
        await run_until_signalled(repairer(clientset, informers, evicting_through(core), resets))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="after --; exits 0 if the GPU was reset")
    run_agent(main(parser.parse_args().command))
