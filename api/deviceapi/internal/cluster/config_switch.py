"""Keeps a node's config in step with its label, for `config-manager` and `device-agent`.

The flags and their environment variables are those of NVIDIA's config-manager.
"""

import contextlib
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.config_files import FALLBACKS, choose_config, link, signal_processes
from deviceapi.internal.cluster.shares import Limit
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.text import printable, quote

log = logging.getLogger("config-manager")

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


@dataclass
class Switch:
    """Links the chosen config where the server reads it, and signals the server when the choice or content changes."""

    config_file_srcdir: Path
    config_file_dst: Path
    default_config: str
    fallback_strategies: list[str]
    send_signal: bool
    signal_number: int
    process_to_signal: str
    _delivered: tuple[Path, bytes] | None = None

    def __post_init__(self) -> None:
        self._errors = LogOnce(log, "Keeping the current config: %s", logging.ERROR)
        with contextlib.suppress(OSError):
            self._delivered = self.config_file_dst.readlink(), self.config_file_dst.read_bytes()

    def follow(self, label: str) -> None:
        """Switches to the config for this value of the node's label. Raises `Invalid` if it cannot."""
        try:
            config = choose_config(self.config_file_srcdir, label, self.default_config, self.fallback_strategies)
            wanted = config.absolute(), config.read_bytes()
            if wanted == self._delivered:
                return
            link(self.config_file_dst, config)
            log.info("The config is %s", printable(str(config)))
            if self.send_signal:
                count = signal_processes(self.process_to_signal, self.signal_number)
                log.info("Signalled %d running %s", count, self.process_to_signal)
        except OSError as error:
            raise Invalid(f"cannot switch the config: {error}") from None
        self._delivered = wanted

    def follow_or_log(self, label: str) -> str:
        """Does what `follow` does, but logs an error once and returns its text, or an empty string."""
        try:
            self.follow(label)
        except Invalid as error:
            self._errors.update([printable(str(error))])
        else:
            self._errors.clear()
        return self._errors.text


def _fallbacks(_: click.Context, __: click.Parameter, text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if unknown := [name for name in names if name not in FALLBACKS]:
        raise click.BadParameter(f"{quote(unknown[0])} is not one of {', '.join(FALLBACKS)}")
    return names


def option(flag: str, *name: str, **settings: Any) -> Decorator:
    """Returns a click option that also reads the environment variable of the same name, such as NODE_NAME."""
    variable = flag.removeprefix("--").replace("-", "_").upper()
    if isinstance(settings.get("default"), Limit):  # click would show its two fields, since it is a tuple.
        settings["default"] = str(settings["default"])
    return click.option(flag, *name, envvar=variable, show_envvar=True, show_default=True, **settings)


def switch_options(*, required: bool) -> Decorator:
    """Returns a decorator that adds an option for each field of `Switch`, and one for `node_label`."""
    path = {"required": required, "type": click.Path(path_type=Path)}
    options = (
        option("--node-label", default="nvidia.com/device-plugin.config", help="The label that names the config."),
        option("--config-file-srcdir", **path, help="The mounted ConfigMap."),
        option("--config-file-dst", **path, help="The link that the server reads."),
        option("--default-config", default="", help="The config of a node without the label."),
        option("--fallback-strategies", default="", callback=_fallbacks, help="With no default: named, single, empty."),
        option(
            "--send-signal",
            type=bool,
            default=True,
            is_flag=False,
            flag_value=True,
            help="Signal the server after a switch.",
        ),
        option(
            "--signal",
            "signal_number",
            type=click.IntRange(1, signal.NSIG - 1),
            default=int(signal.SIGHUP),
            help="The number of the signal to send.",
        ),
        option("--process-to-signal", default="nvidia-device-plugin", help="The name of the server's process."),
    )

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for add_option in reversed(options):
            command = add_option(command)
        return command

    return decorate
