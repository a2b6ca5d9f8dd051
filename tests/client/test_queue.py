import asyncio

import pytest

from deviceapi_client import RateLimiter, WorkQueue
from deviceapi_fake import FakeClock


@pytest.fixture
def clock():
    return FakeClock(frozen=True)


async def test_a_key_waits_once_and_keeps_its_place():
    queue = WorkQueue()
    for key in "abab":
        queue.add(key)
    assert [await queue.get(), await queue.get(), len(queue)] == ["a", "b", 0]


async def test_a_key_added_while_it_runs_waits_until_it_is_done():
    queue = WorkQueue()
    queue.add("a")
    await queue.get()
    queue.add("a")
    assert len(queue) == 0
    queue.done("a")
    assert len(queue) == 1


async def test_the_earliest_delay_counts_once(clock):
    queue = WorkQueue(clock=clock)
    for delay in (30, 10, 20):
        queue.add_after("a", delay)
    clock.advance(9)
    assert len(queue) == 0
    clock.advance(1)
    queue.done(await queue.get())
    clock.advance(100)
    assert len(queue) == 0


async def test_an_items_back_off_doubles_up_to_its_cap_until_forgotten(clock):
    queue = WorkQueue(RateLimiter(base_delay=1, max_delay=4), clock=clock)
    for delay in (1, 2, 4, 4):
        queue.add_rate_limited("a")
        clock.advance(delay - 0.5)
        assert len(queue) == 0
        clock.advance(0.5)
        assert len(queue) == 1
        queue.done(await queue.get())
    assert queue.failures("a") == 4
    queue.forget("a")
    assert queue.failures("a") == 0


async def test_retries_of_many_items_share_one_rate(clock):
    queue = WorkQueue(RateLimiter(base_delay=0, rate=2, burst=3), clock=clock)
    for key in range(10):
        queue.add_rate_limited(key)
    assert len(queue) == 3
    clock.advance(1)
    assert len(queue) == 5


async def test_shutting_down_frees_every_worker():
    queue = WorkQueue()
    workers = asyncio.gather(queue.get(), queue.get())
    await asyncio.sleep(0)
    queue.shut_down()
    queue.add("a")
    assert await workers == [None, None]
