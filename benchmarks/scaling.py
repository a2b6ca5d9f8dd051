"""How an informer grows with its objects, and how soon things start and recover."""

import asyncio
import contextlib
import gc
import logging
import statistics
import time
import timeit
import tracemalloc
from collections.abc import AsyncIterator, Callable

from benchmarks.common import Figures, report, sample_gpu, scratch
from deviceapi_client import Clientset, InformerFactory
from deviceapi_fake import FakeServer
from tests.support.helpers import until

SIZES = (1000, 2500, 5000, 10_000)


async def sync_ms(clientset: Clientset) -> float:
    gc.collect()
    async with InformerFactory(clientset) as informers:
        started = time.perf_counter()
        await informers.device_v1alpha1.gpus.wait_for_sync()
        return (time.perf_counter() - started) * 1000


async def filled_cache(clientset: Clientset, size: int) -> tuple[float, dict[str, Callable[[], object]]]:
    """Its MiB, and look-ups in it."""
    tracemalloc.start()
    async with InformerFactory(clientset) as informers:
        informer = informers.device_v1alpha1.gpus
        await informer.wait_for_sync()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    informer.add_indexer("uuid", lambda gpu: [gpu.spec.uuid])
    name, lister = sample_gpu(size // 2).metadata.name, informer.lister
    return held / 2**20, {
        f"{size} get us": lambda: lister.get(name),
        f"{size} index us": lambda: lister.by_index("uuid", name),
    }


@contextlib.asynccontextmanager
async def server_with(size: int) -> AsyncIterator[Clientset]:
    with scratch() as processes:
        await processes.fake("--gpus=0", "--kubelet-socket=", "--datastore-endpoint=memory")
        async with Clientset(processes.target) as clientset:
            for first in range(0, size, 50):
                await asyncio.gather(*(clientset.device_v1alpha1.gpus.create(sample_gpu(first + n)) for n in range(50)))
            yield clientset


async def growth() -> Figures:
    """The sizes take turns, so that the machine's moods fall on all of them."""
    figures, look_ups = {}, {}
    async with contextlib.AsyncExitStack() as stack:
        clientsets = [await stack.enter_async_context(server_with(size)) for size in SIZES]
        rounds = [[await sync_ms(clientset) for clientset in clientsets] for _ in range(15)]
        for size, clientset, syncs in zip(SIZES, clientsets, zip(*rounds, strict=True), strict=True):
            figures[f"{size} sync ms"] = statistics.median(syncs)
            figures[f"{size} MiB"], more = await filled_cache(clientset, size)
            look_ups |= more
    timings = [{name: timeit.timeit(call, number=1000) * 1000 for name, call in look_ups.items()} for _ in range(50)]
    return figures | {name: statistics.median(each[name] for each in timings) for name in look_ups}


async def recovery_ms(outages: tuple[float, ...]) -> float:
    """The longest that an informer took to be watching again, from the moment that the server was back."""
    async with FakeServer() as server, server.clientset() as clientset, InformerFactory(clientset) as informers:
        informer, seconds = informers.device_v1alpha1.gpus, []
        for outage in outages:
            await until(lambda: informer.connected)
            await server.stop()
            await asyncio.sleep(outage)
            await server.start()
            started = time.perf_counter()
            await until(lambda: informer.connected)
            seconds.append(time.perf_counter() - started)
    return max(seconds) * 1000


async def fixtures_ms() -> float:
    seconds = []
    for _ in range(11):
        started = time.perf_counter()
        async with FakeServer() as server, server.clientset(), server.kubelet():
            seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) * 1000


async def measure() -> Figures:
    figures = {"fixtures ms": await fixtures_ms(), "recovery ms": await recovery_ms((0.1, 0.5, 1, 2, 5, 60))}
    return figures | await growth()


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The outages are our own doing.
    report(asyncio.run(measure()))
