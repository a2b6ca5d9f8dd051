"""Tells the fakes of the errors in users' functions, which the SDK otherwise only logs."""

from collections.abc import Callable
from typing import NamedTuple


class Failure(NamedTuple):
    """An error that a reconciler, timer, handler, predicate, key function or indexer has raised."""

    what: str
    """Names the function and its object, as in "the handler notify, on GPU-1,"."""
    error: BaseException
    is_retried: bool


observers: set[Callable[[Failure], None]] = set()
"""It is empty unless a fake is open in this process."""


def http_status_of(error: BaseException) -> int:
    """Returns the status of the `kubernetes` package's ApiException, or else 0, without importing that package."""
    status = getattr(error, "status", None)
    return status if type(error).__module__.startswith("kubernetes.") and isinstance(status, int) else 0


def report_failure(what: str, error: BaseException, *, is_retried: bool) -> None:
    for observe in list(observers):
        observe(Failure(what, error, is_retried))
