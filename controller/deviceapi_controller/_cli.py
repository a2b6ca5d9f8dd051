"""The entry point of `device-controller`, which checks for the `kubernetes` extra before it imports the rest."""

import sys
from importlib.util import find_spec


def main() -> None:
    if find_spec("kubernetes") is None:
        sys.exit("device-controller needs an extra: pip install 'node-device-api[kubernetes]'")
    from deviceapi_controller._flags import device_controller

    device_controller(prog_name="device-controller")
