"""The entry point of `device-agent`, which checks for the `kubernetes` extra before it imports the agent."""

import sys
from importlib.util import find_spec, module_from_spec


def main() -> None:
    kubernetes = find_spec("kubernetes")
    if kubernetes is None:
        sys.exit("device-agent needs an extra: pip install 'node-device-api[kubernetes]'")
    # The agent uses only `kubernetes.aio`. Running the package's `__init__` would also load its blocking client,
    # with requests and oauthlib, which would cost 7 MiB on every node.
    sys.modules.setdefault("kubernetes", module_from_spec(kubernetes))
    from deviceapi_agent._flags import device_agent

    device_agent(prog_name="device-agent")
