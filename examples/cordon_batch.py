"""Cordons every GPU of the fleet that has a given driver version or serial, including those that join later.

    python cordon_batch.py --driver 570.86.15 --serial '16524*'

When a GPU no longer matches, as after an upgrade of its driver, the hold is lifted. It needs the role for cordoning.
"""

import argparse
from fnmatch import fnmatchcase

from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_client import Manager

HOLD = "bad-batch.OperatorReady"  # A condition type of its own, so that it never lifts someone else's cordon.


def batch_guard(drivers: list[str], serials: list[str]) -> Manager:
    manager = Manager("cordon-batch", cluster=True)
    gpus = manager.clientset.device_v1alpha1.gpus

    @manager.reconciler(Gpu, workers=16)
    async def judge(gpu: Gpu) -> None:
        hardware = gpu.status.hardware
        if hardware.driver_version in drivers or any(fnmatchcase(hardware.serial, pattern) for pattern in serials):
            await gpus.set_condition(gpu.key, Condition(type=HOLD, status="False", reason="BadBatch"))
        elif any(condition.type == HOLD for condition in gpu.status.conditions):
            await gpus.remove_condition(gpu.key, HOLD)

    return manager


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--driver", action="append", default=[], metavar="VERSION")
    parser.add_argument("--serial", action="append", default=[], metavar="PATTERN")
    options = parser.parse_args()
    batch_guard(options.driver, options.serial).run()
