"""Lets what a reconciler calls, such as a budget, ask for that reconciler to run again."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

from deviceapi.keys import ObjectKey


@dataclass(frozen=True)
class RunningReconcile:
    """One call of a manager's reconciler."""

    enqueue: Callable[[ObjectKey], None]
    key: ObjectKey
    delays: list[float]
    """It runs again after the shortest of these."""


current: ContextVar[RunningReconcile | None] = ContextVar("running_reconcile", default=None)
"""Each reconcile has a task, and so a context, of its own."""


def requeue_after(seconds: float) -> None:
    """Requeues the running reconcile after this long, whatever it returns. Outside a reconcile it does nothing."""
    if running := current.get():
        running.delays.append(seconds)


def in_seconds(span: float | timedelta) -> float:
    return span.total_seconds() if isinstance(span, timedelta) else span
