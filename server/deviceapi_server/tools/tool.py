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

from deviceapi.internal.text import printable
from deviceapi_server.config.flags import add_options, with_two_dashes
from deviceapi_server.config.load import Configuration, Sources, read_settings
from deviceapi_server.config.settings import OPTIONS, Option
from deviceapi_server.system.errors import SetupError

log = logging.getLogger(__name__)

# Those of the server's that decide what is offered.
_SHARED = ("config_file", "mig_strategy", "excluded_gpus", "per_gpu_resources", "container_driver_root")


class Tool:
    """Make it first of all: a config manager may signal as soon as the process exists."""

    def __init__(self, name: str, description: str, own: Mapping[str, Option], more_shared: Sequence[str] = ()) -> None:
        self._name, self._signals = name, queue.SimpleQueue[int]()
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, lambda number, _: self._signals.put(number))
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

    @contextlib.contextmanager
    def ending_on_errors(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            sys.exit(f"{self._name}: {printable(str(error))}")
