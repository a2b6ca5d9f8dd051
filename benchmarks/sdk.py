"""Writes, informers and watches, through the SDK with its defaults, against a server in another process."""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections.abc import AsyncIterator

from benchmarks.common import (
    BACKLOG,
    SAMPLES,
    WATCHERS,
    WRITERS,
    Figures,
    median_ms,
    report,
    sample_gpu,
    scratch,
    timed,
)
from benchmarks.floor import Floor
from deviceapi._tasks import TaskScope
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Clientset, GpuClient, InformerFactory

_changes = itertools.count()


async def write(gpus: GpuClient, gpu: Gpu) -> None:
    gpu.status.conditions[2].message = f"check {next(_changes):07d} has passed"
    await gpus.update_status(gpu, resource_version="")


async def to_handler_ms(clientset: Clientset, gpu: Gpu, floor: Floor) -> tuple[float, float]:
    """Also the empty call, taken in turn with it, so that the machine's moods fall on both."""
    arrivals: asyncio.Queue[float] = asyncio.Queue()
    async with InformerFactory(clientset) as informers:
        informers.device_v1alpha1.gpus.add_event_handler(on_update=lambda *_: arrivals.put_nowait(time.perf_counter()))
        await informers.wait_for_sync()
        seconds, empty = [], []
        for _ in range(10):
            for _ in range(SAMPLES // 5):
                started = time.perf_counter()
                await write(clientset.device_v1alpha1.gpus, gpu)
                seconds.append(await arrivals.get() - started)
            empty += await timed(floor.empty_call, SAMPLES // 5)
    return median_ms(seconds), median_ms(empty)


async def writes_a_second(gpus: GpuClient, objects: list[Gpu], total: int) -> float:
    async def writer(gpu: Gpu) -> None:
        for _ in range(total // len(objects)):
            await write(gpus, gpu)

    started = time.perf_counter()
    await asyncio.gather(*map(writer, objects))
    return total / (time.perf_counter() - started)


async def drained_a_second(gpus: GpuClient, version: str) -> float:
    started = time.perf_counter()
    async with gpus.watch(resource_version=version) as events:
        for _ in range(BACKLOG):
            await anext(events)
    return BACKLOG / (time.perf_counter() - started)


async def fan_out_ms(gpus: GpuClient, gpu: Gpu) -> float:
    version, arrivals = (await gpus.list()).metadata.resource_version, asyncio.Queue[None]()

    async def watch() -> None:
        async with gpus.watch(resource_version=version) as events:
            async for _ in events:
                arrivals.put_nowait(None)

    async def reach_all() -> None:
        await write(gpus, gpu)
        for _ in range(WATCHERS):
            await arrivals.get()

    async with TaskScope() as tasks:
        for _ in range(WATCHERS):
            tasks.spawn(watch(), "watcher")
        return median_ms(await timed(reach_all, 40))


@contextlib.asynccontextmanager
async def serving(*flags: str, full: bool = False) -> AsyncIterator[tuple[Clientset, list[Gpu], Floor]]:
    with scratch() as processes:
        await processes.fake("--kubelet-socket=", *flags)
        async with Clientset(processes.target) as clientset, Floor(processes) as floor:
            objects = [
                await clientset.device_v1alpha1.gpus.create(sample_gpu(number, full=full)) for number in range(WRITERS)
            ]
            yield clientset, objects, floor


async def measure() -> Figures:
    figures = {}
    async with serving("--datastore-endpoint=memory") as (clientset, objects, floor):
        figures["memory to handler ms"], figures["empty call ms"] = await to_handler_ms(clientset, objects[0], floor)
        figures["floor messages/s"] = await floor.messages_a_second(BACKLOG)
    for prefix in ("", "full "):
        async with serving(full=bool(prefix)) as (clientset, objects, floor):
            gpus = clientset.device_v1alpha1.gpus
            figures[f"{prefix}bytes"] = len(bytes(objects[0]))
            figures[f"{prefix}to handler ms"], _ = await to_handler_ms(clientset, objects[0], floor)
            figures[f"{prefix}writes/s"] = await writes_a_second(gpus, objects[:1], 3000)
            version = (await gpus.list()).metadata.resource_version
            figures[f"{prefix}concurrent writes/s"] = await writes_a_second(gpus, objects, BACKLOG)
            figures[f"{prefix}drained/s"] = statistics.median(
                [await drained_a_second(gpus, version) for _ in range(25)]
            )
            figures[f"{prefix}fan-out ms"] = await fan_out_ms(gpus, objects[0])
            data, started = bytes(objects[0]), time.perf_counter()
            for _ in range(10_000):
                Gpu.parse(data)
            figures[f"{prefix}decoded/s"] = 10_000 / (time.perf_counter() - started)
    return figures


if __name__ == "__main__":
    report(asyncio.run(measure()))
