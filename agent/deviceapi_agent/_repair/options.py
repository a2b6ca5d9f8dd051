"""Declares the repair flags, and turns their values into a `Policy`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from deviceapi.internal.cluster.config_switch import option
from deviceapi.internal.codec.durations import seconds
from deviceapi_agent._options import Command, positive_limit, with_options
from deviceapi_agent._repair.policy import Mode, Policy

# A GPU's attempts must fit into its annotations.
_ATTEMPTS = click.IntRange(1, 20)
_PATH = click.Path(path_type=Path)
_LIMIT = positive_limit(advice="to stop repair, use 'device-ctl --cluster repair pause'")
# With its margin, a reset must fit into the longest release.
_LONGEST_RESET_SECONDS = 23 * 3600


def duration(text: str | float) -> float:
    span = seconds(text)
    if span < 1:
        raise ValueError(f"{text} is less than 1s")
    return span


def reset_duration(text: str | float) -> float:
    span = duration(text)
    if span > _LONGEST_RESET_SECONDS:
        raise ValueError(f"{text} is more than 23h")
    return span


_OPTIONS: dict[str, tuple[object, str]] = {
    "reset_command": (str, "For sh, with $GPU_UUID and $GPU_INDEX, in place of nvidia-smi --gpu-reset."),
    "driver_root": (_PATH, "Where nvidia-smi is run, by chroot, and libcuda is found."),
    "host_root": (_PATH, "Where the host's / is mounted. Each command then gets --driver-root at /driver-root."),
    "host_proc": (_PATH, "The host's /proc, which tells who has a GPU open."),
    "reboot_sentinel": (_PATH, "The file that asks for a reboot."),
    "no_reboots": (bool, "If true, a GPU that needs a reboot needs a person instead."),
    "max_attempts": (
        _ATTEMPTS,
        "Resets, requests for a reboot, and drains that led to neither, of one GPU in 24 hours.",
    ),
    "max_concurrent_repairs": (_LIMIT, "Nodes repaired at once: a number, a share such as 1%, or 3,1% for the larger."),
    "max_repairs_per_hour": (_LIMIT, "Nodes that may be repaired in an hour. One more stops all repair."),
    "max_failures_per_hour": (_LIMIT, "Nodes whose repair may fail in an hour. One more stops all repair."),
    "drain_timeout": (duration, "For a GPU's pods to end."),
    "reset_timeout": (reset_duration, "For the reset command."),
    "reboot_timeout": (duration, "For something to reboot the node."),
}


def repair_options(command: Command) -> Command:
    command = with_options(command, _OPTIONS, Policy)
    command = option("--repair-dry-run", is_flag=True, help="Only record what --repair would do.")(command)
    return option("--repair", is_flag=True, help="Drain and reset faulty GPUs, or ask for a reboot.")(command)


def take_policy(arguments: dict[str, Any]) -> Policy:
    """Removes the repair flags from a command's arguments, and returns them as a Policy."""
    is_on = arguments.pop("repair")
    is_dry = arguments.pop("repair_dry_run")
    given = {each.name: arguments.pop(each.name) for each in fields(Policy) if each.name in _OPTIONS}
    given["reset_command"] = given["reset_command"].strip()  # A blank command would succeed, and so pass for a reset.
    return Policy(mode=Mode.DRY_RUN if is_dry else Mode.ON if is_on else Mode.OFF, **given)
