"""A small program's command line, log and signals."""

import argparse
import contextlib
import logging
import os
import queue
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

from deviceapi.internal.runtime.text import printable
from deviceapi_server.config.flags import add_options, with_two_dashes
from deviceapi_server.config.load import Configuration, Sources, read_settings
from deviceapi_server.config.settings import OPTIONS, Option
from deviceapi_server.system.errors import SetupError

log = logging.getLogger(__name__)

# Those of the server's that decide what is offered.
_SHARED = ("config_file", "mig_strategy", "excluded_gpus", "per_gpu_resources", "container_driver_root")


class Stopped(Exception):
    """A signal has told the program to end."""


class Tool:
    """Make it first of all: a config manager may signal as soon as the process exists."""

    def __init__(self, name: str, description: str, own: Mapping[str, Option], more_shared: Sequence[str] = ()) -> None:
        self._name = name
        self._signals = queue.SimpleQueue[int]()
        self._is_told_to_stop = False
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, self._note)
        self._options = {**{name: OPTIONS[name] for name in (*_SHARED, *more_shared)}, **own}
        self.parser = argparse.ArgumentParser(prog=name, description=description, allow_abbrev=False)
        self.parser.add_argument("--version", "-v", action="version", version=f"{name} {version('node-device-api')}")
        add_options(self.parser, self._options, {})
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    def sources(self, variables: Mapping[str, str] = os.environ) -> Sources:
        """A variable that only the server reads cannot stop this program."""
        ours = {
            name: variables[name] for each in self._options.values() for name in each.variables if name in variables
        }
        return Sources(vars(self.parser.parse_args(with_two_dashes(sys.argv[1:]))), ours)

    def read(self, sources: Sources) -> Configuration:
        configuration = read_settings(sources)
        for warning in configuration.warnings:
            log.warning("%s", printable(warning))
        return configuration

    def wait(self, seconds: float | None) -> int | None:
        """Returns the signal that came, if one did."""
        try:
            return self._signals.get(timeout=seconds)
        except queue.Empty:
            return None

    def raise_if_stopped(self) -> None:
        """For slow work to call as it waits. An exception from the handler itself could land in any cleanup."""
        if self._is_told_to_stop:
            raise Stopped

    def _note(self, number: int, _: object) -> None:
        self._is_told_to_stop |= number != signal.SIGHUP
        self._signals.put(number)

    @contextlib.contextmanager
    def ending_on_errors(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            sys.exit(f"{self._name}: {printable(str(error))}")
