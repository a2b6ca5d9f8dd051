"""Keeps the agent from fighting another writer as fast as the API server lets them."""

import contextlib
from collections import deque
from collections.abc import Iterator

from deviceapi.clock import Clock
from deviceapi.errors import FailedPrecondition

_MOST_REPEATS = 3
_SECONDS = 60.0


class WriteLoopGuard:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._written: dict[str, tuple[object, deque[float]]] = {}

    @contextlib.contextmanager
    def writing(self, what: str, content: object) -> Iterator[None]:
        """Around a write. To write the same content again is to undo someone else's."""
        last, times = self._written.get(what, (None, deque[float](maxlen=_MOST_REPEATS)))
        now = self._clock.monotonic()
        is_a_repeat = content == last
        if is_a_repeat and len(times) == _MOST_REPEATS and now - times[0] < _SECONDS:
            raise FailedPrecondition(f"something keeps changing {what}; is there a second device-agent on this node?")
        yield
        if is_a_repeat:
            times.append(now)
        self._written[what] = content, times
