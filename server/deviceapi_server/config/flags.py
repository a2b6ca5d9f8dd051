"""Builds the command-line parser from the settings, accepting flags as a Go program does."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from deviceapi_server.config import values
from deviceapi_server.config.settings import OPTIONS, Option
from deviceapi_server.system.errors import SetupError

_METAVARS: dict[object, str] = {values.boolean: "BOOL", values.absolute_path: "PATH", values.kernel_log: "PATH"}


class _RaisingParser(argparse.ArgumentParser):
    """A parser that raises SetupError instead of exiting, for use inside another program."""

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)


def build_parser(
    program: str, description: str, defaults: Mapping[str, str], *, exits: bool = True
) -> argparse.ArgumentParser:
    parser = (argparse.ArgumentParser if exits else _RaisingParser)(
        prog=program, usage="%(prog)s [FLAG ...]", description=description, allow_abbrev=False
    )
    parser.epilog = "A flag beats a variable, and a variable beats the config file."
    parser.add_argument("--version", "-v", action="store_true", help="print the version and exit")
    parser.add_argument(
        "--check-config", action="store_true", help="print each setting with its origin, and fail on any warning"
    )
    add_options(parser, OPTIONS, defaults)
    return parser


def add_options(parser: argparse.ArgumentParser, options: Mapping[str, Option], defaults: Mapping[str, str]) -> None:
    for name, option in options.items():
        default = defaults.get(name, option.default)
        notes = [f"default {default}"] if default else []
        notes += [f"${variable}" for variable in option.variables]
        may_stand_alone = option.parse in (values.boolean, values.kernel_log)
        parser.add_argument(
            *option.flags,
            dest=name,
            action="append" if option.repeats else "store",
            nargs="?" if may_stand_alone else None,
            const="true" if may_stand_alone else None,
            metavar="LIST" if option.repeats else _METAVARS.get(option.parse, "VALUE"),
            help=f"{option.help} ({'; '.join(notes)})".replace("%", "%%"),
        )


def with_two_dashes(arguments: Sequence[str]) -> list[str]:
    """Rewrites Go's `-flag` spelling as `--flag`."""
    return [f"-{argument}" if re.match(r"-[a-z]{2}", argument) else argument for argument in arguments]
