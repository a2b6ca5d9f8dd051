"""The main function that `device-apiserver` and `device-fake-server` share: flags, signals and exit codes."""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

from deviceapi.internal.runtime.text import printable
from deviceapi_server.app.configuration import ConfigKeeper
from deviceapi_server.app.logs import configure_logging
from deviceapi_server.config.flags import build_parser, with_two_dashes
from deviceapi_server.config.load import Configuration, Sources, load
from deviceapi_server.system.descriptors import raise_descriptor_limit, retry_on_fd_exhaustion
from deviceapi_server.system.errors import NoDriver, SetupError

if TYPE_CHECKING:
    from deviceapi_server.app.server import Server

log = logging.getLogger(__name__)

# The longest that a CPU-bound thread, such as a large patch or a scrape, may hold the GIL while the event loop waits.
_GIL_SWITCH_SECONDS = 0.0005
_M_ARENA_MAX = -8  # From glibc's malloc.h.

Start = Callable[[ConfigKeeper, argparse.Namespace], contextlib.AbstractAsyncContextManager["Server"]]


class Program:
    """A server's command line. `run` parses the flags, starts the server, reloads on SIGHUP and stops on SIGTERM."""

    def __init__(self, name: str, description: str, defaults: Mapping[str, str]) -> None:
        self._name = name
        self._defaults = defaults
        self.parser = build_parser(name, description, defaults)

    def run(self, start: Start) -> None:
        # Block SIGHUP until it has a handler: a config manager may send it at once, and by default it kills.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        options = self.parser.parse_args(with_two_dashes(sys.argv[1:]))
        if options.version:
            from importlib.metadata import version

            print(self._name, version("node-device-api"))
            return
        sources = Sources(vars(options), os.environ, self._defaults)
        try:
            if options.check_config:
                _print_and_check(load(sources))
                return
            raise_descriptor_limit()
            _use_one_malloc_arena()
            config = ConfigKeeper(sources)
            configure_logging(config.settings.log_format, config.settings.log_level)
            config.log_configuration()
            sys.setswitchinterval(_GIL_SWITCH_SECONDS)
            import uvloop

            async def serve(reload: asyncio.Event) -> None:
                try:
                    await _serve(start(config, options), reload)
                except NoDriver as error:
                    config.fall_back_for_driver(error)
                    await _serve(start(config, options), reload)

            uvloop.run(_until_signalled(serve))
        except SetupError as error:
            sys.exit(f"{self._name}: {printable(str(error))}")


def _use_one_malloc_arena() -> None:
    """Lowers peak memory. By default glibc gives threads their own arenas, so one cannot reuse what another freed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _print_and_check(configuration: Configuration) -> None:
    rows = [(name, printable(value) or "-", origin) for name, value, origin in configuration.describe()]
    widths = [min(max(len(row[column]) for row in rows), 56) for column in (0, 1)]
    for name, value, origin in rows:
        print(f"{name:<{widths[0]}}  {value:<{widths[1]}}  {origin}")
    if configuration.warnings:
        sys.exit("\n".join(f"warning: {printable(warning)}" for warning in configuration.warnings))


async def _until_signalled(serve: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    loop = asyncio.get_running_loop()
    reload = asyncio.Event()
    serving = asyncio.ensure_future(serve(reload))

    def stop() -> None:
        if not serving.cancelling():
            log.info("Stopping")
            serving.cancel()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        loop.add_signal_handler(number, stop)
    loop.add_signal_handler(signal.SIGHUP, reload.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    with contextlib.suppress(asyncio.CancelledError):
        await serving


async def _serve(starting: contextlib.AbstractAsyncContextManager["Server"], reload: asyncio.Event) -> None:
    async with starting as server:
        # A full garbage collection blocks the event loop, so exempt the start-up objects, and run it a fifth as often.
        gc.freeze()
        gc.set_threshold(700, 10, 50)
        while True:
            await reload.wait()
            reload.clear()
            with contextlib.suppress(SetupError):  # The server has already reported the error, and keeps running.
                await retry_on_fd_exhaustion(server.reloader.reload)
