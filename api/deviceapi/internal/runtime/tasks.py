"""Helpers for asyncio tasks: scopes that own background tasks, and safe handling of cancellation."""

import asyncio
import contextlib
from collections.abc import Awaitable, Coroutine, Iterator
from types import TracebackType
from typing import Any, Self, TypeVar

T = TypeVar("T")


class TaskScope:
    """A TaskGroup for background tasks. Leaving the block cancels them, and a task that fails makes the block fail.

    A single error is raised as itself and not in an ExceptionGroup, so that `except NotFound` around the block works.
    """

    def __init__(self) -> None:
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, Any], name: str) -> asyncio.Task[Any]:
        task = self._group.create_task(coroutine, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def __aenter__(self) -> Self:
        await self._group.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            await self._group.__aexit__(kind, error, traceback)
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            only_error = group.exceptions[0]
        else:
            return
        if only_error is not error:
            raise only_error


async def stop_task(task: asyncio.Task[Any]) -> None:
    """Cancels a task and waits for its end, without mistaking its cancellation for the caller's."""
    task.cancel()
    await asyncio.wait([task])


@contextlib.contextmanager
def keeping_cancellation() -> Iterator[None]:
    """Raises CancelledError if the task was cancelled inside the block, even if the block swallowed that.

    gRPC swallows a cancellation that arrives just as a call ends, and a retry loop would then go on for ever.
    """
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    except Exception:
        if task.cancelling() <= before:
            raise
    if task.cancelling() > before:
        raise asyncio.CancelledError


async def uninterrupted(step: Awaitable[T]) -> T:
    """Awaits a short step to its end. A cancellation that arrives meanwhile is raised afterwards."""
    running = asyncio.ensure_future(step)
    with keeping_cancellation():
        while not running.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        return running.result()


async def isolated(work: Awaitable[T]) -> T:
    """Runs a user's code in a task of its own, so that what it does to its cancellation state cannot end ours.

    Before Python 3.13, a TaskGroup whose child fails leaves its task looking cancelled for good.
    """
    with keeping_cancellation():
        return await asyncio.ensure_future(work)


def is_cancelling() -> bool:
    """Returns whether the current task itself is being cancelled, as opposed to something that it awaited."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
