"""The `device-apiserver` command."""

import gc

DESCRIPTION = "Serves this node's GPUs over the Device API, and to the kubelet as its device plugin."


def main() -> None:
    # Imports leave no garbage, so collecting during them would only delay the kubelet's first device list.
    gc.disable()
    from deviceapi_server.app.machine import this_machine
    from deviceapi_server.app.program import Program
    from deviceapi_server.app.startup import running_server

    gc.freeze()
    gc.enable()
    Program("device-apiserver", DESCRIPTION, {}).run(
        lambda config, _: running_server(config, this_machine(config.settings))
    )
