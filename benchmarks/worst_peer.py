"""The worst that we know how to do to the read-only socket and the metrics port. Each abuse runs until it is killed."""

import asyncio
import contextlib
import itertools
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from deviceapi.wire.device_v1alpha1 import EVENT_KIND, GPU_KIND
from deviceapi_server.system.descriptors import raise_descriptor_limit
from tests.support.bare_peer import BarePeer

PATHS = {verb: rpc.path for verb, rpc in GPU_KIND.rpcs.items()}
HEALTH = "/grpc.health.v1.Health/Watch"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
CHECKS = "/nvidia.nvsentinel.v1alpha1.DiagnosticsService/RunChecks"
EVENTS = EVENT_KIND.rpcs["list"].path
SCRAPERS = 80
LONGEST_HEAD = b"GET /metrics HTTP/1.0\r\n" + (b"A: " + b"x" * 65_000 + b"\r\n") * 98


def request(verb: str, **fields: Any) -> bytes:
    return bytes(GPU_KIND.rpcs[verb].request(**fields).SerializeToString())


def hold(path: Path, calls: list[tuple[str, bytes]], connections: int, pause: float = 0, **how: Any) -> None:
    """Makes the calls on each connection, reads nothing, and starts again when the server hangs up."""
    while True:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for _ in range(connections):
                peer = stack.enter_context(contextlib.closing(BarePeer(path)))
                for method, data in calls:
                    peer.call(method, data, **how)
                    time.sleep(pause)
            while True:
                time.sleep(0.5)
                peer.ping()
        time.sleep(0.05)


def unread(path: Path, name: str) -> None:
    calls = [(PATHS["watch"], b""), (PATHS["watch_batches"], b"")] * 16 + [(PATHS["list"], b"")] * 8
    calls += [(PATHS["get"], request("get", name=name))] * 16 + [(HEALTH, b"")] * 40 + [(REFLECTION, b":\0")] * 4
    hold(path, calls, 8)


def half_sent(path: Path, _: str) -> None:
    hold(path, [(PATHS["list"], bytes(1000))] * 60, 1000, missing_bytes=60_000)


def refused(path: Path, _: str) -> None:
    """Fills the socket's buffer with refusals, so that the later ones cannot be sent."""
    hold(path, [(PATHS["create"], b"")] * 5000, 1000, pause=0.0001)


def cancelled(path: Path, _: str) -> None:
    while True:
        with contextlib.suppress(OSError), contextlib.closing(BarePeer(path)) as peer:
            for _turn in range(100):
                for _call in range(50):
                    peer.call(PATHS["list"], cancel=True)
                time.sleep(0.005)


def costly(path: Path, name: str) -> None:
    """Reads its answers, and asks again at once: lists, checks, readings, and the longest selectors, each new."""
    numbers = itertools.count()

    def selecting() -> bytes:
        return request("list", opts={"label_selector": f"!n{next(numbers)}," + ",".join(["a!=b"] * 255)})

    async def ask(channel: grpc.aio.Channel, method: str, data: Callable[[], bytes]) -> None:
        while True:
            with contextlib.suppress(grpc.aio.AioRpcError):
                await channel.unary_unary(method)(data(), wait_for_ready=True)

    async def ask_all() -> None:
        async with grpc.aio.insecure_channel(f"unix://{path}", [("grpc.max_receive_message_length", -1)]) as channel:
            calls = [(PATHS["list"], selecting), (PATHS["list"], bytes), (CHECKS, bytes), (EVENTS, bytes)] * 24
            calls += [(PATHS["readings"], lambda: request("readings", name=name))] * 8
            await asyncio.gather(*(ask(channel, *call) for call in calls))

    asyncio.run(ask_all())


def long_headers(port: int) -> None:
    while True:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(LONGEST_HEAD)
            connection.recv(1)
        time.sleep(0.5)


def scrape(port: int) -> None:
    while True:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            while connection.recv(1 << 20):
                pass
        time.sleep(0.05)


ABUSES = {abuse.__name__: abuse for abuse in (costly, unread, half_sent, refused, cancelled)}

if __name__ == "__main__":
    read_only_socket, metrics_port, largest_object, *chosen = sys.argv[1:]
    raise_descriptor_limit()
    for _ in range(SCRAPERS):
        for scraper in (scrape, long_headers):
            threading.Thread(target=scraper, args=(int(metrics_port),)).start()
    for each in chosen:
        threading.Thread(target=ABUSES[each], args=(Path(read_only_socket), largest_object)).start()
    print("abusing", flush=True)
    threading.Event().wait()
