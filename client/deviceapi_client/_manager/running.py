"""Lets what a reconciler calls, such as a budget, ask for that reconciler to run again."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from deviceapi.keys import ObjectKey


@dataclass
class RunningReconcile:
    """One call of a manager's reconciler."""

    enqueue: Callable[[ObjectKey], None]
    key: ObjectKey
    delays: list[float] = field(default_factory=list)
    """It runs again after the shortest of these."""
    is_unfinished: bool = False
    """Whether something that it asked for was held back, so that its finalizer must stay."""


current: ContextVar[RunningReconcile | None] = ContextVar("running_reconcile", default=None)
"""Each reconcile has a task, and so a context, of its own."""


def requeue_after(seconds: float) -> None:
    """Requeues the running reconcile after this long, whatever it returns. Outside a reconcile it does nothing."""
    if running := current.get():
        running.delays.append(seconds)


def retry_after(seconds: float) -> None:
    """As `requeue_after`, for work that was held back. It also keeps the finalizer of an object that is deleted."""
    if running := current.get():
        running.delays.append(seconds)
        running.is_unfinished = True
