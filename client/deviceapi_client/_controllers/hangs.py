"""Notices a reconcile that runs for too long, and logs where it waits."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from deviceapi.keys import ObjectKey

log = logging.getLogger("deviceapi_client")

HUNG_SECONDS = 60.0
"""This is twice the default deadline of a call, so a call that only times out is no hang."""


class HangDetector:
    """Logs one line when a reconcile has run for `limit` seconds, and one if it ends after all.

    It goes by real time, as a reconcile's timeout does, so a fake clock's jump accuses nobody.
    """

    def __init__(self, name: str, limit: float) -> None:
        self._name = name
        self._limit = limit
        self.hung: set[ObjectKey] = set()

    @contextlib.contextmanager
    def watching(self, key: ObjectKey, task: asyncio.Future[Any]) -> Iterator[None]:
        started = time.monotonic()
        timer = asyncio.get_running_loop().call_later(self._limit, self._report, key, task)
        try:
            yield
        finally:
            timer.cancel()
            if key in self.hung:
                self.hung.remove(key)
                log.info("%s is no longer hung on %s, after %.0f s", self._name, key, time.monotonic() - started)

    def _report(self, key: ObjectKey, task: asyncio.Future[Any]) -> None:
        if not task.done():
            self.hung.add(key)
            log.warning(
                "%s seems hung on %s: after %g s it still waits at %s. If it may take that long, give it a timeout",
                *(self._name, key, self._limit, _where_it_waits(task)),
            )


def _where_it_waits(task: asyncio.Future[Any]) -> str:
    """Describes the chain of awaits, outermost first, without the Manager's wrappers and asyncio's own frames."""
    places = [
        f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        for frame in _suspended_frames(task.get_coro() if isinstance(task, asyncio.Task) else None)
        if not frame.f_globals.get("__name__", "").startswith(("asyncio.", "deviceapi_client._manager."))
    ]
    return " > ".join(places) or "a future"


def _suspended_frames(awaited: Any) -> Iterator[FrameType]:
    """`Task.get_stack` gives only the outermost frame of a suspended coroutine."""
    while frame := getattr(awaited, "cr_frame", None):
        yield frame
        awaited = awaited.cr_await
