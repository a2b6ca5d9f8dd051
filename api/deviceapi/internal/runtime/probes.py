"""Serves /metrics, /healthz and /readyz, from threads, so that a stuck event loop is reported too.

h11 reads and writes the HTTP. The limit on connections is ours, because it must drop the oldest and not the newest.
"""

import abc
import asyncio
import contextlib
import logging
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from http import HTTPStatus
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any, NamedTuple, TypeVar

import h11

log = logging.getLogger(__name__)

T = TypeVar("T")

_ANSWER_SECONDS = 5.0
MAX_CONNECTIONS = 64
MAX_HEAD_BYTES = 16 * 1024
# Each connection's thread competes with the event loop for the GIL, so connections are accepted at a limited rate.
# At this rate, a full accept queue still drains before a probe times out.
_SECONDS_BETWEEN_CONNECTIONS = 0.008


class Probes(NamedTuple):
    """The state of a program's health checks, as /healthz and /readyz report it."""

    problems: Mapping[str, str]
    """Maps each check's name to its error, which is empty if the check passes."""
    is_ready: bool


class ProbeEndpoints(abc.ABC):
    """A program subclasses this to supply its metrics and its health checks."""

    loop: asyncio.AbstractEventLoop

    @abc.abstractmethod
    def metrics_text(self) -> bytes:
        """Returns the metrics in Prometheus's text format. It is called on a thread, not on the event loop."""

    @abc.abstractmethod
    def probes(self) -> Probes: ...

    def run_on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the event loop, from another thread. Raises TimeoutError if the loop is stuck."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result(_ANSWER_SECONDS)
        finally:
            future.cancel()

    async def answer_probe(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path not in ("/healthz", "/readyz"):
            return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"
        problems, is_ready = self.probes()
        lines = [
            f"[-]{name} failed: {problem}\n" if problem else f"[+]{name} ok\n" for name, problem in problems.items()
        ]
        # A restart would cure none of these problems, so they fail the readiness probe and not the liveness probe.
        failing = path == "/readyz" and not is_ready
        return HTTPStatus.SERVICE_UNAVAILABLE if failing else HTTPStatus.OK, "".join(lines).encode(errors="replace")


class _Scrapes:
    """Limits the CPU time that scrapes of /metrics can take.

    Concurrent scrapes share one rendering. A pause after each rendering leaves the event loop four fifths of the time.
    """

    def __init__(self, endpoints: ProbeEndpoints) -> None:
        self._endpoints = endpoints
        self._rendering = threading.Lock()
        self._text = b""
        self._begun_at = 0.0
        self._next_render_at = 0.0

    def fresh_text(self) -> bytes:
        asked_at = time.monotonic()
        if not self._rendering.acquire(timeout=_ANSWER_SECONDS):
            raise TimeoutError
        try:
            if self._begun_at < asked_at:
                time.sleep(max(self._next_render_at - time.monotonic(), 0))
                begun_at = time.monotonic()
                self._text = self._endpoints.metrics_text()
                now = time.monotonic()
                self._begun_at = begun_at
                self._next_render_at = now + min(4 * (now - begun_at), 1.0)
            return self._text
        finally:
            self._rendering.release()


class _Listener(ThreadingTCPServer):
    """A TCP server with one thread for each connection, and limits on both."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 512

    def __init__(self, host: str, port: int, endpoints: ProbeEndpoints) -> None:
        if ":" in host or (not host and socket.has_dualstack_ipv6()):
            self.address_family = socket.AF_INET6
        self.endpoints = endpoints
        self.scrapes = _Scrapes(endpoints)
        self._free_threads = threading.Semaphore(2 * MAX_CONNECTIONS)
        self._connections: list[socket.socket] = []
        super().__init__((host, port), _Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        """Starts a connection's thread, and drops the oldest connection if there are too many.

        Refusing the newest instead would let idle connections fail the liveness probe.
        """
        self._connections = [other for other in self._connections if other.fileno() >= 0] + [request]
        if len(self._connections) > MAX_CONNECTIONS:
            with contextlib.suppress(OSError):
                self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        self._free_threads.acquire()  # A thread outlives its connection for as long as it waits for an answer.
        super().process_request(request, client_address)
        time.sleep(_SECONDS_BETWEEN_CONNECTIONS)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._free_threads.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A request from %s failed: %r", client_address, sys.exception())


class _Handler(BaseRequestHandler):
    """Answers one request, and then closes the connection."""

    server: _Listener
    request: socket.socket

    def handle(self) -> None:
        self.request.settimeout(_ANSWER_SECONDS)
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        try:
            # h11 applies its limit only to a head that is incomplete, so never give it more than one byte too many.
            while (event := http.next_event()) is h11.NEED_DATA:
                http.receive_data(self.request.recv(MAX_HEAD_BYTES + 1 - len(http.trailing_data[0])))
        except h11.RemoteProtocolError as error:
            reason = f"the request is malformed, or its headers are over the limit of {MAX_HEAD_BYTES} bytes\n"
            self._respond(http, HTTPStatus(error.error_status_hint), reason.encode())
            return
        if not isinstance(event, h11.Request):  # The peer has closed the connection without a request.
            return
        if event.method == b"GET":
            self._respond(http, *self._get(event.target.decode().partition("?")[0]))
        else:
            self._respond(http, HTTPStatus.NOT_IMPLEMENTED, b"")

    def _get(self, path: str) -> tuple[HTTPStatus, bytes]:
        endpoints = self.server.endpoints
        try:
            if path == "/metrics":
                return HTTPStatus.OK, self.server.scrapes.fresh_text()
            return endpoints.run_on_loop(endpoints.answer_probe(path))
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"[-]the event loop does not answer\n"

    def _respond(self, http: h11.Connection, status: HTTPStatus, body: bytes) -> None:
        headers = [
            ("Content-Type", "text/plain; version=0.0.4; charset=utf-8"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        response = h11.Response(status_code=status, reason=status.phrase, headers=headers)
        self.request.sendall(http.send(response) + http.send(h11.Data(body)) + http.send(h11.EndOfMessage()))


@contextlib.asynccontextmanager
async def serving(endpoints: ProbeEndpoints, address: tuple[str, int]) -> AsyncIterator[int]:
    """Serves the endpoints inside the block, and yields the port. Raises OSError if it cannot listen."""
    endpoints.loop = asyncio.get_running_loop()
    with _Listener(*address, endpoints) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.25,), name="metrics", daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            await asyncio.to_thread(listener.shutdown)
