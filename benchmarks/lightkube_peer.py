"""The work of `sdk.py`, through lightkube's asyncio client. It has no informer, so a plain watch stands in for one."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from lightkube import AsyncClient, KubeConfig
from lightkube.config.models import Cluster, User
from lightkube.generic_resource import create_global_resource

from benchmarks.cluster import KIND
from benchmarks.common import BACKLOG, WATCHERS, WRITERS, median_ms, next_message, sample_gpu
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.manifests import to_manifest
from tests.support.api_server import ApiServer

GPU = create_global_resource(KIND[0], KIND[1], "Gpu", KIND[2])


def _ready(gpu: Any) -> Any:
    return next(each for each in gpu["status"]["conditions"] if each["type"] == "Ready")


class Lightkube:
    def __init__(self, writer: AsyncClient, watchers: AsyncClient, objects: list[Any]) -> None:
        self._writer = writer
        self._watchers = watchers
        self._objects = objects

    async def latest_version(self) -> str:
        listed = self._writer.list(GPU)
        assert [gpu async for gpu in listed]
        return str(listed.resourceVersion)

    async def to_handler_ms(self, count: int) -> float:
        return await self._arrival_ms(1, count)

    async def fan_out_ms(self, count: int) -> float:
        return await self._arrival_ms(WATCHERS, count)

    async def writes_a_second(self, writers: int, total: int) -> float:
        async def writer(gpu: Any) -> None:
            for _ in range(total // writers):
                await self._write(gpu)

        started = time.perf_counter()
        await asyncio.gather(*map(writer, self._objects[:writers]))
        return total / (time.perf_counter() - started)

    async def drained_a_second(self, version: str) -> float:
        started = time.perf_counter()
        async with self._events_since(version) as events:
            for _ in range(BACKLOG):
                assert _ready((await anext(events))[1])
        return BACKLOG / (time.perf_counter() - started)

    async def _write(self, gpu: Any) -> None:
        gpu["status"]["conditions"][0].update(message=next_message(), lastTransitionTime=datetime.now(UTC).isoformat())
        gpu.update(await self._writer.replace(gpu))

    def _events_since(self, version: str) -> Any:
        return contextlib.aclosing(self._watchers.watch(GPU, resource_version=version))

    async def _arrival_ms(self, listeners: int, count: int) -> float:
        version = await self.latest_version()
        arrivals = asyncio.Queue[float]()
        seconds = []

        async def listen() -> None:
            async with self._events_since(version) as events:
                async for _, gpu in events:
                    assert _ready(gpu)
                    arrivals.put_nowait(time.perf_counter())

        async with TaskScope() as tasks:
            for _ in range(listeners):
                tasks.spawn(listen(), "watcher")
            for _ in range(count):
                started = time.perf_counter()
                await self._write(self._objects[0])
                seconds.append(max([await arrivals.get() for _ in range(listeners)]) - started)
        return median_ms(seconds)


@contextlib.asynccontextmanager
async def connected(server: ApiServer, *, full: bool) -> AsyncIterator[Lightkube]:
    """The watchers have a client of their own, since they would take all 100 connections of the writer's."""
    cluster = Cluster(server=server.url, certificate_auth=str(server.certificate))
    config = KubeConfig.from_one(cluster=cluster, user=User(token=server.admin_token))
    async with contextlib.AsyncExitStack() as stack:
        writer, watchers = (AsyncClient(config, trust_env=False) for _ in range(2))
        stack.push_async_callback(writer.close)
        stack.push_async_callback(watchers.close)
        samples = (GPU(to_manifest(sample_gpu(WRITERS + number, full=full))) for number in range(WRITERS))
        yield Lightkube(writer, watchers, [await writer.create(sample) for sample in samples])
