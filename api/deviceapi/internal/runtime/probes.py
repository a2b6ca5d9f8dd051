"""/metrics, /healthz and /readyz."""

import abc
import asyncio
import contextlib
import io
import logging
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_ANSWER_SECONDS = 5.0
MAX_CONNECTIONS = 64
MAX_HEAD_BYTES = 16 * 1024
# Each connection's thread contends with the event loop for the interpreter. A full queue still drains within a probe.
_SECONDS_BETWEEN_CONNECTIONS = 0.008


class Probes(NamedTuple):
    problems: Mapping[str, str]
    """For each check, what is wrong, or an empty text."""
    is_ready: bool


class ProbeEndpoints(abc.ABC):
    """What a program has to show."""

    loop: asyncio.AbstractEventLoop

    @abc.abstractmethod
    def metrics_text(self) -> bytes:
        """Is called on a thread."""

    @abc.abstractmethod
    def probes(self) -> Probes: ...

    def on_the_loop(self, question: Coroutine[Any, Any, T]) -> T:
        """For another thread. An answer also proves that the event loop turns."""
        answer = asyncio.run_coroutine_threadsafe(question, self.loop)
        try:
            return answer.result(_ANSWER_SECONDS)
        finally:
            answer.cancel()

    async def answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path not in ("/healthz", "/readyz"):
            return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"
        problems, is_ready = self.probes()
        lines = [
            f"[-]{name} failed: {problem}\n" if problem else f"[+]{name} ok\n" for name, problem in problems.items()
        ]
        # A restart cures none of these, so they fail readiness alone.
        failing = path == "/readyz" and not is_ready
        return HTTPStatus.SERVICE_UNAVAILABLE if failing else HTTPStatus.OK, "".join(lines).encode(errors="replace")


class _Scrapes:
    """Those that wait share the next text. Each then rests, to leave the interpreter four fifths of its time."""

    def __init__(self, site: ProbeEndpoints) -> None:
        self._site = site
        self._writing = threading.Lock()
        self._text = b""
        self._begun_at = 0.0
        self._rested_at = 0.0

    def fresh_text(self) -> bytes:
        asked_at = time.monotonic()
        if not self._writing.acquire(timeout=_ANSWER_SECONDS):
            raise TimeoutError
        try:
            if self._begun_at < asked_at:
                time.sleep(max(self._rested_at - time.monotonic(), 0))
                begun_at = time.monotonic()
                self._text = self._site.metrics_text()
                now = time.monotonic()
                self._begun_at = begun_at
                self._rested_at = now + min(4 * (now - begun_at), 1.0)
            return self._text
        finally:
            self._writing.release()


class _Listener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 512

    def __init__(self, host: str, port: int, site: ProbeEndpoints) -> None:
        if ":" in host or (not host and socket.has_dualstack_ipv6()):
            self.address_family = socket.AF_INET6
        self.site = site
        self.scrapes = _Scrapes(site)
        self._free_threads = threading.Semaphore(2 * MAX_CONNECTIONS)
        self._connections: list[socket.socket] = []
        super().__init__((host, port), _Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest connection makes way. Refusing the newest would let idle ones fail the liveness probe."""
        self._connections = [each for each in self._connections if each.fileno() >= 0] + [request]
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


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    timeout = _ANSWER_SECONDS

    def handle(self) -> None:
        """The library would read 6 MiB of headers from each connection, and copy them several times."""
        head = bytearray()
        while len(head) <= MAX_HEAD_BYTES and (line := self.rfile.readline(MAX_HEAD_BYTES)).strip():
            head += line
        if len(head) > MAX_HEAD_BYTES:
            refusal = f"the limit of a request's headers is {MAX_HEAD_BYTES} bytes\n"
            self.wfile.write(f"HTTP/1.0 431 Request Header Fields Too Large\r\n\r\n{refusal}".encode())
            return
        with self.rfile:
            self.rfile = io.BytesIO(head)
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        site = self.server.site
        try:
            if path == "/metrics":
                status = HTTPStatus.OK
                body = self.server.scrapes.fresh_text()
            else:
                status, body = site.on_the_loop(site.answer(path))
        except TimeoutError:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            body = b"[-]the event loop does not answer\n"
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and are not worth a line each."""


@contextlib.asynccontextmanager
async def serving(site: ProbeEndpoints, address: tuple[str, int]) -> AsyncIterator[int]:
    """Gives the port. Raises OSError."""
    site.loop = asyncio.get_running_loop()
    with _Listener(*address, site) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.25,), name="metrics", daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            await asyncio.to_thread(listener.shutdown)
