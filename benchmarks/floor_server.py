"""A bare grpc.aio server on a Unix socket. It passes bytes, and for a write commits them to SQLite on a thread."""

import asyncio
import sqlite3
import sys
from typing import Any

import grpc
import uvloop


async def serve(target: str, database: str) -> None:
    disk = sqlite3.connect(database, isolation_level=None, check_same_thread=False)
    disk.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t AS SELECT x'' AS data")
    watchers: set[asyncio.Queue[bytes]] = set()

    async def empty(request: bytes, context: Any) -> bytes:
        return b""

    async def stream(request: bytes, context: Any) -> None:
        for _ in range(int(request)):
            await context.write(bytes(400))

    async def write(request: bytes, context: Any) -> bytes:
        await asyncio.get_running_loop().run_in_executor(None, disk.execute, "UPDATE t SET data = ?", (request,))
        for watcher in watchers:
            watcher.put_nowait(request)
        return request

    async def watch(request: bytes, context: Any) -> None:
        watchers.add(written := asyncio.Queue[bytes]())
        try:
            await context.write(b"")
            while True:
                await context.write(await written.get())
        finally:
            watchers.remove(written)

    handlers = {
        "Empty": grpc.unary_unary_rpc_method_handler(empty),
        "Stream": grpc.unary_stream_rpc_method_handler(stream),
        "Write": grpc.unary_unary_rpc_method_handler(write),
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("floor", handlers)])
    server.add_insecure_port(target)
    await server.start()
    print("serving", flush=True)
    await asyncio.Event().wait()


uvloop.run(serve(*sys.argv[1:]))
