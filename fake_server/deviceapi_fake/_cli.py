"""The `device-fake-server` command."""

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from deviceapi.internal.runtime.addresses import TARGET_VARIABLE
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_fake import _inject
from deviceapi_fake._churn import churn
from deviceapi_fake._machine import simulated_machine
from deviceapi_fake._node import SimulatedNode
from deviceapi_fake._profiles import BUILT_IN, DEFAULT_PROFILE, load_profile
from deviceapi_server.app.configuration import ConfigKeeper
from deviceapi_server.app.machine import kernel_boot_id
from deviceapi_server.app.program import Program
from deviceapi_server.app.server import Server
from deviceapi_server.app.startup import running_server
from deviceapi_server.config.flags import with_two_dashes
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.sockets import listening

DESCRIPTION = (
    "device-apiserver on simulated GPUs: no root, no driver. "
    "To break a running one's GPU, see 'device-fake-server inject --help'."
)


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("TMPDIR") or "/tmp", f"device-api-{os.getuid()}")


def _seconds(text: str) -> float:
    seconds = float(text)
    if not 0.001 <= seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text} is not between 0.001 and 86400 seconds")
    return seconds


def _is_given_a_kubelet() -> bool:
    parser = argparse.ArgumentParser("device-fake-server", add_help=False, allow_abbrev=False)
    parser.add_argument("--kubelet-socket", default=os.environ.get("KUBELET_SOCKET"))
    return bool(parser.parse_known_args(with_two_dashes(sys.argv[1:]))[0].kubelet_socket)


def main() -> None:
    defaults = {"bind_address": f"unix://{_user_folder()}/device-api.sock", "datastore": "memory", "kubelet_socket": ""}
    # Write specs to the real CDI folder only for a kubelet's pods, because they would replace those of real GPUs.
    if os.getuid() or not _is_given_a_kubelet():
        defaults["cdi_root"] = f"{_user_folder()}/cdi"
    if sys.argv[1:2] == ["inject"]:
        _inject.main(sys.argv[2:], defaults["bind_address"])
        return
    program = Program("device-fake-server", DESCRIPTION, defaults)
    simulation = program.parser.add_argument_group("the simulation")
    simulation.add_argument(
        "--gpus", type=int, metavar="N", help="how many GPUs (default: the profile's number, 8 for h100)"
    )
    simulation.add_argument(
        "--profile", default=DEFAULT_PROFILE, help=f"{', '.join(BUILT_IN)}, or a YAML file (default {DEFAULT_PROFILE})"
    )
    simulation.add_argument(
        "--churn",
        type=int,
        nargs="?",
        const=0,
        metavar="SEED",
        help="break and mend GPUs at random, from a seed (default 0)",
    )
    simulation.add_argument(
        "--churn-interval",
        type=_seconds,
        default=2.0,
        metavar="SECONDS",
        help="the time between those changes (default 2)",
    )
    program.run(_start)


@contextlib.asynccontextmanager
async def _start(config: ConfigKeeper, options: argparse.Namespace) -> AsyncIterator[Server]:
    settings = config.settings
    if settings.dra and not (settings.kubeconfig or "KUBERNETES_SERVICE_HOST" in os.environ):
        raise SetupError(
            "--dra would list simulated GPUs in your current cluster; name the one to use with --kubeconfig"
        )
    profile = load_profile(options.profile, options.gpus, settings.node)
    node = SimulatedNode(profile, kernel_boot_id() if settings.datastore else "")
    writes_specs_there = settings.uses_cdi and Path(settings.cdi_root).parent == _user_folder()
    if settings.bind_address.parent == _user_folder() or writes_specs_there:
        _claim_user_folder()
    async with (
        running_server(config, simulated_machine(node, settings)) as server,
        listening(
            _inject.control_server(server, node),
            _inject.control_socket(settings.bind_address),
            0o660,
            settings.socket_group,
        ),
        TaskScope() as tasks,
    ):
        if options.churn is not None:
            tasks.spawn(
                churn(node, options.churn, options.churn_interval, server.monitor.trigger.timer.expire), "churn"
            )
        print(f"export {TARGET_VARIABLE}={shlex.quote(f'unix://{settings.bind_address}')}", flush=True)
        yield server


def _claim_user_folder() -> None:
    """Creates the user's private folder, and checks its owner, since another user could have created it first."""
    folder = _user_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
    if folder.exists() and folder.lstat().st_uid != os.getuid():
        raise SetupError(f"{folder} belongs to another user; choose another socket with --bind-address")
