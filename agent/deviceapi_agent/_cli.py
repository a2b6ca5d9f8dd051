"""The entry point of `device-agent`, which checks for the `kubernetes` extra before it imports the agent."""

import sys
from importlib.util import find_spec


def main() -> None:
    if find_spec("kubernetes") is None:
        sys.exit("device-agent needs an extra: pip install 'node-device-api[kubernetes]'")
    from deviceapi_agent._flags import device_agent

    device_agent(prog_name="device-agent")
