"""Writes, informers and watches, through the SDK with its defaults, against a server in another process."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from benchmarks.common import BACKLOG, WATCHERS, WRITERS, median_ms, next_message, sample_gpu, scratch, timed
from deviceapi.conditions import find_condition
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Clientset, GpuClient, InformerFactory


async def write(gpus: GpuClient, gpu: Gpu) -> None:
    ready = gpu.status.conditions[0]
    ready.message, ready.last_transition_time = next_message(), datetime.now(UTC)
    gpu.metadata = (await gpus.update_status(gpu)).metadata


class Sdk:
    def __init__(self, clientset: Clientset, objects: list[Gpu]) -> None:
        self._clientset, self._gpus, self._objects = clientset, clientset.device_v1alpha1.gpus, objects
        self.sample = bytes(objects[0])

    async def latest_version(self) -> str:
        return (await self._gpus.list()).metadata.resource_version

    async def to_handler_ms(self, count: int) -> float:
        arrivals, seconds = asyncio.Queue[float](), []
        async with InformerFactory(self._clientset) as informers:
            informer = informers.device_v1alpha1.gpus
            informer.add_event_handler(
                on_update=lambda _, new: find_condition(new, "Ready") and arrivals.put_nowait(time.perf_counter())
            )
            await informer.wait_for_sync()
            for _ in range(count):
                started = time.perf_counter()
                await write(self._gpus, self._objects[0])
                seconds.append(await arrivals.get() - started)
        return median_ms(seconds)

    async def writes_a_second(self, writers: int, total: int) -> float:
        async def writer(gpu: Gpu) -> None:
            for _ in range(total // writers):
                await write(self._gpus, gpu)

        started = time.perf_counter()
        await asyncio.gather(*map(writer, self._objects[:writers]))
        return total / (time.perf_counter() - started)

    async def drained_a_second(self, version: str) -> float:
        started = time.perf_counter()
        async with self._gpus.watch(resource_version=version) as events:
            for _ in range(BACKLOG):
                assert find_condition((await anext(events)).object, "Ready")
        return BACKLOG / (time.perf_counter() - started)

    async def fan_out_ms(self, count: int) -> float:
        version, arrivals = await self.latest_version(), asyncio.Queue[None]()

        async def watch() -> None:
            async with self._gpus.watch(resource_version=version) as events:
                async for _ in events:
                    arrivals.put_nowait(None)

        async def reach_all() -> None:
            await write(self._gpus, self._objects[0])
            for _ in range(WATCHERS):
                await arrivals.get()

        async with TaskScope() as tasks:
            for _ in range(WATCHERS):
                tasks.spawn(watch(), "watcher")
            return median_ms(await timed(reach_all, count))


@contextlib.asynccontextmanager
async def serving(*flags: str, full: bool = False) -> AsyncIterator[Sdk]:
    with scratch() as processes:
        await processes.fake("--kubelet-socket=", *flags)
        async with Clientset(processes.target) as clientset:
            gpus = clientset.device_v1alpha1.gpus
            yield Sdk(clientset, [await gpus.create(sample_gpu(number, full=full)) for number in range(WRITERS)])
