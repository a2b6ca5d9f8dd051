"""The `device-deploy` command."""

import sys
from importlib.util import find_spec

from deviceapi.errors import ApiError
from deviceapi.internal.runtime.text import printable


def main() -> None:
    if find_spec("kubernetes") is None:
        sys.exit("device-deploy needs an extra: pip install 'node-device-api[kubernetes]'")
    from deviceapi_deploy._commands import device_deploy

    try:
        device_deploy(prog_name="device-deploy")
    except ApiError as error:
        sys.exit(f"device-deploy: {printable(str(error))}")
