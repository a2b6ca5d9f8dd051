"""Runs a manager as the whole program: its log, its signals, and the end of its process."""

import asyncio
import contextlib
import faulthandler
import logging
import signal
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from deviceapi.errors import ApiError
from deviceapi.internal.runtime.text import printable

_STANDARD_ERROR = 2


class Program:
    """The process of `Manager.run`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._threads = ThreadPoolExecutor(thread_name_prefix="asyncio")

    def run(self, main: Callable[[], Awaitable[None]], stop_gracefully: Callable[[], bool]) -> None:
        """Runs `main`. A signal calls `stop_gracefully`, and cancels `main` if that returns False."""
        if _is_in_an_event_loop():
            raise RuntimeError(
                "manager.run() starts an event loop, and one is running already, as in a notebook or an async test; "
                "use 'async with manager:' instead, or 'await manager.open()' and later 'await manager.close()'"
            )
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        try:
            asyncio.run(self._until_signalled(main, stop_gracefully))
        except* ApiError as errors:  # Several informers may be refused at once.
            sys.exit("\n".join(f"{self._name}: {printable(str(error))}" for error in errors.exceptions))

    def end_within(self, seconds: float | None) -> None:
        """Ends the process after that long, unless this is called again first. None only cancels the last call.

        A leader's time runs out even if its event loop is stuck. This timer needs no GIL, and prints the stacks.
        """
        if seconds is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(seconds, exit=True, file=_STANDARD_ERROR)

    async def wait_for_threads(self) -> None:
        """Returns once the threads that cancelled reconciles have left running have ended."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
        await asyncio.to_thread(self._threads.shutdown)

    async def _until_signalled(self, main: Callable[[], Awaitable[None]], stop_gracefully: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(self._threads)
        task = asyncio.current_task()
        assert task is not None
        with contextlib.suppress(asyncio.CancelledError), contextlib.ExitStack() as handlers:
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, lambda: stop_gracefully() or task.cancel())
                # At exit Python waits for threads, and only a signal's default action can interrupt that.
                handlers.callback(loop.remove_signal_handler, number)
            await main()


def _is_in_an_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
