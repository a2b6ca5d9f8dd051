"""grpc.aio passing bare bytes over a Unix socket. As a program, it is the server."""

import asyncio
import sys
import time
from pathlib import Path
from typing import Any

import grpc
import uvloop


async def serve(target: str) -> None:
    async def empty(request: bytes, context: Any) -> bytes:
        return b""

    async def stream(request: bytes, context: Any) -> None:
        for _ in range(int(request)):
            await context.write(bytes(400))

    handlers = {
        "Empty": grpc.unary_unary_rpc_method_handler(empty),
        "Stream": grpc.unary_stream_rpc_method_handler(stream),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("floor", handlers)])
    server.add_insecure_port(target)
    await server.start()
    print("serving", flush=True)
    await asyncio.Event().wait()


class Floor:
    def __init__(self, processes: Any) -> None:
        self._processes = processes

    async def __aenter__(self) -> "Floor":
        target = f"unix://{self._processes.folder}/floor.sock"
        self.process = self._processes.start("python", Path(__file__), target)
        await self.process.logs("serving")
        self._channel: Any = grpc.aio.insecure_channel(target)
        self._empty = self._channel.unary_unary("/floor/Empty")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    async def empty_call(self) -> None:
        await self._empty(b"")

    async def messages_a_second(self, count: int) -> float:
        started = time.perf_counter()
        async for _ in self._channel.unary_stream("/floor/Stream")(b"%d" % count):
            pass
        return count / (time.perf_counter() - started)


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
