"""Background tasks that belong to an `async with`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Coroutine, Iterator
from types import TracebackType
from typing import Any, Self, TypeVar

T = TypeVar("T")


class TaskScope:
    """A TaskGroup for tasks that run until told to stop: leaving cancels them, and one that dies fails the owner.

    A lone error comes out as itself, so that `except NotFound` around the block works as a reader expects.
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
            lone = group.exceptions[0]
        else:
            return
        if lone is not error:
            raise lone


async def stop_task(task: asyncio.Task[Any]) -> None:
    """Cancels a task and waits for its end, without mistaking its cancellation for the caller's."""
    task.cancel()
    await asyncio.wait([task])


@contextlib.contextmanager
def keeping_cancellation() -> Iterator[None]:
    """For awaits of gRPC, which swallows a cancellation that comes just as its work ends. A retry loop would go on."""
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
    """Sees a short step through, and only then lets a cancellation go on."""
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
    """Tells this task's own cancellation from that of something which it awaited."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
