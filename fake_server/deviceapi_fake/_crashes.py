"""Fails a test in which a reconciler, timer, handler, predicate, key function or indexer has crashed.

The record is one for the whole process, since a controller can follow several fakes, or none but a cluster's objects.
"""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus

from deviceapi.errors import AlreadyExists, ApiError, Conflict, Expired, FailedPrecondition, NotFound, Unavailable
from deviceapi_client import TerminalError
from deviceapi_client._controllers.controller import MisusedReconciler
from deviceapi_client._failures import Failure, http_status_of, observers

# These come of a stale cache, an outage or a busy device, and a later attempt can succeed.
_TRANSIENT_ERRORS = (AlreadyExists, Conflict, Expired, FailedPrecondition, NotFound, TimeoutError, Unavailable)
_TRANSIENT_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.GONE, HTTPStatus.TOO_MANY_REQUESTS)
_MAX_KEPT = 1000

CLUSTER_OUTAGE = "the fake cluster answers"
"""The message of every refusal that `FakeCluster.api_failing` causes begins with this."""
# The eviction of such a pod is answered with a 500, by a real API server too.
_SEVERAL_BUDGETS = "more than one PodDisruptionBudget"

_Kinds = tuple[type[BaseException], ...]


class _Recorder:
    """Keeps the crashes that no test has expected, until one of them is raised."""

    def __init__(self) -> None:
        self.expectations: list[tuple[_Kinds, list[BaseException]]] = []
        self._injected: set[tuple[str, str]] = set()
        self._crashes: list[Failure] = []
        self._open_fakes: set[object] = set()

    def attach(self, fake: object) -> None:
        self._open_fakes.add(fake)
        observers.add(self._observe)

    def detach(self, fake: object) -> None:
        self._open_fakes.discard(fake)
        if not self._open_fakes:
            observers.discard(self._observe)
            self._injected.clear()

    def note_injected(self, error: ApiError) -> None:
        """Notes an error with which the test fails a call. Only its code and message reach the client."""
        self._injected.add((error.code, str(error)))

    def take_crashes(self) -> list[Failure]:
        crashes = self._crashes
        self._crashes = []
        return crashes

    def _observe(self, failure: Failure) -> None:
        for kinds, caught in reversed(self.expectations):
            if _is_one_of(failure.error, kinds):
                caught.append(failure.error)
                return
        if not (failure.is_retried and self._is_routine(failure.error)) and len(self._crashes) < _MAX_KEPT:
            self._crashes.append(failure)

    def _is_routine(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return all(map(self._is_routine, error.exceptions))
        if isinstance(error, AssertionError):
            return False
        if isinstance(error, TerminalError):  # A reconciler that gives up has handled its error.
            return not isinstance(error, MisusedReconciler)
        is_injected = CLUSTER_OUTAGE in str(error) or (
            isinstance(error, ApiError) and (error.code, str(error)) in self._injected
        )
        if is_injected or isinstance(error, _TRANSIENT_ERRORS) or _has_a_transient_status(error):
            return True
        return error.__cause__ is not None and self._is_routine(error.__cause__)


recorder = _Recorder()


def raise_if_crashed() -> None:
    """Raises `AssertionError`, caused by the first crash since the last call, if there was one."""
    __tracebackhide__ = True
    if crashes := recorder.take_crashes():
        what, error, _ = crashes[0]
        more = f" Another {len(crashes) - 1} followed." if len(crashes) > 1 else ""
        raise AssertionError(
            f"{what} crashed with {error!r}.{more} "
            f"If the test means it to, run it inside 'with deviceapi_fake.expect_crashes({type(error).__name__}):'"
        ) from error


@contextlib.contextmanager
def expect_crashes(*kinds: type[BaseException]) -> Iterator[list[BaseException]]:
    """Lets reconcilers, timers and handlers raise these errors inside the block, and fails if none does.

    With no argument, any error is expected. It yields a list, to which each of those errors is added.
    """
    __tracebackhide__ = True
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError("expect_crashes takes classes of errors, as in expect_crashes(KeyError)")
    caught: list[BaseException] = []
    recorder.expectations.append((kinds or (BaseException,), caught))
    try:
        yield caught
    finally:
        recorder.expectations[:] = [each for each in recorder.expectations if each[1] is not caught]
    if not caught:
        raise_if_crashed()
        raise AssertionError("nothing crashed inside expect_crashes; call settle() before the block ends")


def _is_one_of(error: BaseException, kinds: _Kinds) -> bool:
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, kinds):
        return all(_is_one_of(each, kinds) for each in error.exceptions)
    return isinstance(error, kinds)


def _has_a_transient_status(error: BaseException) -> bool:
    status = http_status_of(error)
    if status == HTTPStatus.INTERNAL_SERVER_ERROR:
        return _SEVERAL_BUDGETS in str(error)
    return status in _TRANSIENT_STATUSES
