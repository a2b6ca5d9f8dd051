"""How an informer grows with its objects, and how soon things start and recover."""

import asyncio
import gc
import logging
import statistics
import time
import timeit
import tracemalloc

from benchmarks.common import Figures, report, sample_gpu, scratch
from deviceapi_client import Clientset, InformerFactory
from deviceapi_fake import FakeServer
from tests.support.helpers import until

SIZES = (1000, 2500, 5000, 10_000)


async def at_size(clientset: Clientset, size: int) -> Figures:
    seconds = []
    for traced in (*[False] * 9, True):
        gc.collect()
        if traced:
            tracemalloc.start()
        async with InformerFactory(clientset) as informers:
            started, informer = time.perf_counter(), informers.device_v1alpha1.gpus
            await informer.wait_for_sync()
            seconds.append(time.perf_counter() - started)
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
    informer.add_indexer("uuid", lambda gpu: [gpu.spec.uuid])
    name, lister = sample_gpu(size // 2).metadata.name, informer.lister
    return {
        f"{size} sync ms": statistics.median(seconds[:-1]) * 1000,
        f"{size} MiB": held / 2**20,
        f"{size} get us": min(timeit.repeat(lambda: lister.get(name), number=1000)) * 1000,
        f"{size} index us": min(timeit.repeat(lambda: lister.by_index("uuid", name), number=1000)) * 1000,
    }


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
    with scratch() as processes:
        await processes.fake("--gpus=0", "--kubelet-socket=", "--datastore-endpoint=memory")
        async with Clientset(processes.target) as clientset:
            for have, size in zip((0, *SIZES), SIZES, strict=False):
                for first in range(have, size, 50):
                    await asyncio.gather(
                        *(clientset.device_v1alpha1.gpus.create(sample_gpu(n)) for n in range(first, first + 50))
                    )
                figures |= await at_size(clientset, size)
    return figures


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The outages are our own doing.
    report(asyncio.run(measure()))
