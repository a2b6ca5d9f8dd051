"""A custom repair policy, in place of device-agent's: it evicts no pods, and resets a GPU at most once per boot.

COMMAND gets the GPU in $GPU_UUID, as in: -- sh -c 'nvidia-smi --gpu-reset -i "$GPU_UUID"'.
"""

import argparse

from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Manager, run_command

TRIED_IN_BOOT = "example.com/reset-in-boot"
RESET_SECONDS = 300

manager = Manager("repair")
gpus = manager.clientset.device_v1alpha1.gpus
command: list[str] = []


async def resets(uuid: str) -> bool:
    return await run_command(command, GPU_UUID=uuid) == 0


@manager.reconciler(Gpu, field_selector="status.discovered=true", timeout=RESET_SECONDS)
async def repair(gpu: Gpu) -> None:
    status = gpu.status
    if status.recommended_action != "COMPONENT_RESET" or gpu.metadata.annotations.get(TRIED_IN_BOOT) == status.boot_id:
        return
    if status.allocations or not status.allocations_known:  # The reconciler runs again when the GPU's last pod ends.
        return
    async with gpus.released(gpu.key, timeout=RESET_SECONDS) as release:
        # Record the attempt first, so that an agent which crashes during the reset does not repeat it.
        await gpus.patch(gpu.key, {"metadata": {"annotations": {TRIED_IN_BOOT: status.boot_id}}})
        if await resets(gpu.metadata.name):
            release.report_reset()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="after --; exits 0 if the GPU was reset")
    command += parser.parse_args().command
    manager.run()
