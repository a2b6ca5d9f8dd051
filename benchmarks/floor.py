"""Calls to `floor_server.py`: what the transport and the disk cost before any work of ours."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from benchmarks.common import BACKLOG, median_ms, scratch, timed
from deviceapi.internal.runtime.tasks import TaskScope

_PAYLOAD = 400


class Floor:
    def __init__(self, channel: Any, pid: int) -> None:
        self.pid, self._channel = pid, channel
        self._empty, self._write = (channel.unary_unary(f"/floor/{name}") for name in ("Empty", "Write"))

    async def empty_call(self) -> None:
        await self._empty(b"")

    async def empty_call_ms(self, count: int) -> float:
        return median_ms(await timed(self.empty_call, count))

    async def messages_a_second(self) -> float:
        started = time.perf_counter()
        async for _ in self._channel.unary_stream("/floor/Stream")(b"%d" % BACKLOG):
            pass
        return BACKLOG / (time.perf_counter() - started)

    async def writes_a_second(self, count: int) -> float:
        return count / sum(await timed(self._durable_write, count))

    async def to_handler_ms(self, count: int) -> float:
        arrivals, seconds = asyncio.Queue[float](), []

        async def listen() -> None:
            async for _ in self._channel.unary_stream("/floor/Watch")(b""):
                arrivals.put_nowait(time.perf_counter())

        async with TaskScope() as tasks:
            tasks.spawn(listen(), "watcher")
            await arrivals.get()
            for _ in range(count):
                started = time.perf_counter()
                await self._durable_write()
                seconds.append(await arrivals.get() - started)
        return median_ms(seconds)

    async def _durable_write(self) -> None:
        await self._write(b"%0*d" % (_PAYLOAD, time.time_ns()))  # SQLite skips a write that changes nothing.


@contextlib.asynccontextmanager
async def bare_server() -> AsyncIterator[Floor]:
    with scratch() as processes:
        program = Path(__file__).with_name("floor_server.py")
        process = processes.start("python", program, processes.target, processes.database)
        await process.logs("serving")
        async with grpc.aio.insecure_channel(processes.target) as channel:
            yield Floor(channel, process.pid)
