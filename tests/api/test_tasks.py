import asyncio
import contextlib

import pytest

from deviceapi.internal.runtime.tasks import TaskScope, keeping_cancellation, uninterrupted


async def test_a_task_that_dies_fails_its_owner_with_its_own_error():
    async def die():
        raise KeyError("gone")

    async def own():
        async with TaskScope() as tasks:
            tasks.spawn(die(), "dies")
            await asyncio.Event().wait()

    with pytest.raises(KeyError, match="gone"):
        await own()


async def test_a_cancellation_that_a_library_swallows_is_raised_again():
    async def work():
        with keeping_cancellation(), contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    task = asyncio.create_task(work())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_an_uninterrupted_step_ends_before_its_caller_is_cancelled():
    may_end, ended = asyncio.Event(), []

    async def step():
        ended.append(await may_end.wait())

    task = asyncio.create_task(uninterrupted(step()))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.sleep(0)
    may_end.set()
    await asyncio.wait([task])
    assert ended == [True]
    assert task.cancelled() is True
