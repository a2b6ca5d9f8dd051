"""The command line, logging and signal handling of the small programs beside the server."""

import argparse
import contextlib
import logging
import math
import os
import queue
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version

from deviceapi.internal.runtime.text import printable
from deviceapi_server.config.flags import add_options, with_two_dashes
from deviceapi_server.config.load import Configuration, Sources, read_settings
from deviceapi_server.config.settings import OPTIONS, Option
from deviceapi_server.system.errors import SetupError

log = logging.getLogger(__name__)

# The server's settings that decide which devices are offered, which these programs must agree on.
_SHARED_SETTINGS = ("config_file", "mig_strategy", "excluded_gpus", "per_gpu_resources", "container_driver_root")
_WAIT_STEP_SECONDS = 0.1
_SIGNAL_POLL_SECONDS = 1.0

Interrupt = Callable[[], None]
"""A callback that raises if a wait must end early, such as `Tool.raise_if_stopped`."""


class Stopped(Exception):
    """The program has received a signal to stop."""


class Tool:
    """One program's flags and signals. Create it first, since a config manager may send SIGHUP at any time."""

    def __init__(self, name: str, description: str, own: Mapping[str, Option], more_shared: Sequence[str] = ()) -> None:
        self._name = name
        self._signals = queue.SimpleQueue[int]()
        self._should_stop = False
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, self._on_signal)
        self._options = {**{name: OPTIONS[name] for name in (*_SHARED_SETTINGS, *more_shared)}, **own}
        self.parser = argparse.ArgumentParser(prog=name, description=description, allow_abbrev=False)
        self.parser.add_argument("--version", "-v", action="version", version=f"{name} {version('node-device-api')}")
        add_options(self.parser, self._options, {})
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    def sources(self, variables: Mapping[str, str] = os.environ) -> Sources:
        """Parses the command line. Variables that only the server reads are dropped, so a bad one cannot fail us."""
        ours = {
            name: variables[name] for option in self._options.values() for name in option.variables if name in variables
        }
        return Sources(vars(self.parser.parse_args(with_two_dashes(sys.argv[1:]))), ours)

    def read(self, sources: Sources) -> Configuration:
        configuration = read_settings(sources)
        for warning in configuration.warnings:
            log.warning("%s", printable(warning))
        return configuration

    def wait(self, seconds: float | None) -> int | None:
        """Waits for a signal, and returns its number, or None on a timeout."""
        # Python runs a handler only between bytecodes, so a signal that comes just as a wait begins does not end it.
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while True:
            with contextlib.suppress(queue.Empty):
                return self._signals.get(timeout=max(0, min(deadline - time.monotonic(), _SIGNAL_POLL_SECONDS)))
            if time.monotonic() >= deadline:
                return None

    def raise_if_stopped(self) -> None:
        """Raises Stopped after a stop signal.

        Slow work polls this, because an exception raised by the signal handler itself could interrupt any cleanup code.
        """
        if self._should_stop:
            raise Stopped

    def _on_signal(self, number: int, _: object) -> None:
        self._should_stop |= number != signal.SIGHUP
        self._signals.put(number)

    @contextlib.contextmanager
    def ending_on_errors(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            sys.exit(f"{self._name}: {printable(str(error))}")


def wait_for(has_happened: Callable[[float], bool], seconds: float, interrupt: Interrupt | None) -> bool:
    """Polls `has_happened`, which may block for the seconds that it is given. Returns False on a timeout."""
    deadline = time.monotonic() + seconds
    while not has_happened(_WAIT_STEP_SECONDS):
        if interrupt:
            interrupt()
        if time.monotonic() >= deadline:
            return False
    return True
