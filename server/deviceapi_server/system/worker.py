"""A thread for calls that block, and may never return."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Worker:
    """Runs blocking calls in order on a daemon thread. Unlike an executor, it cannot keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.put(None)

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Queues a call, and returns its future. Cancelling the future does not stop the call."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((function, future))
        return future

    def _run(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                result = function()
                error = None
            except Exception as raised:
                result = None
                error = raised
            call_on_loop(future.get_loop(), settle, future, result, error)


def call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop closed while the thread was stuck.
        loop.call_soon_threadsafe(callback, *arguments)


def settle(future: asyncio.Future[T], result: T, error: Exception | None = None) -> None:
    """Sets a future's result or exception, unless it is already done or cancelled."""
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
