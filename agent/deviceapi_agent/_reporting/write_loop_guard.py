"""Keeps the agent and another writer from undoing each other's writes as fast as the API server allows."""

import contextlib
from collections import deque
from collections.abc import Iterator

import cachetools

from deviceapi.clock import Clock
from deviceapi.errors import FailedPrecondition

_MOST_REPEATS = 3
_SECONDS = 60.0
_MOST_REMEMBERED = 512


class WriteLoopGuard:
    """Limits how often the same content is written again, which is needed only if someone else has changed it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._written: cachetools.LRUCache[str, tuple[object, deque[float]]] = cachetools.LRUCache(_MOST_REMEMBERED)

    def forget(self, what: str) -> None:
        self._written.pop(what, None)

    @contextlib.contextmanager
    def writing(self, what: str, content: object) -> Iterator[None]:
        """Wraps a write. Raises `FailedPrecondition` instead if this content has been repeated too often of late."""
        last, times = self._written.get(what, (None, deque[float](maxlen=_MOST_REPEATS)))
        now = self._clock.monotonic()
        is_a_repeat = content == last
        if is_a_repeat and len(times) == _MOST_REPEATS and now - times[0] < _SECONDS:
            raise FailedPrecondition(f"something keeps changing {what}; is there a second device-agent on this node?")
        yield
        if is_a_repeat:
            times.append(now)
        self._written[what] = content, times
