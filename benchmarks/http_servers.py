"""The resident memory that each HTTP library would add to the server, for its metrics and probes.

Each sample is a fresh process. It imports the rest of the server first, since that shares modules with the libraries.
"""

import asyncio
import contextlib
import importlib
import json
import resource
import statistics
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

_SAMPLES = 5
_REQUESTS = 100


async def _with_http_server() -> int:
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


async def _with_h11() -> int:
    from deviceapi.internal.runtime.probes import ProbeEndpoints, Probes, serving

    class Endpoints(ProbeEndpoints):
        def metrics_text(self) -> bytes:
            return b""

        def probes(self) -> Probes:
            return Probes({}, is_ready=True)

    return await _exit_stack.enter_async_context(serving(Endpoints(), ("127.0.0.1", 0)))


async def _with_aiohttp() -> int:
    from aiohttp import web

    async def handle(_: web.BaseRequest) -> web.Response:
        return web.Response()

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    _exit_stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return int(runner.addresses[0][1])


LIBRARIES: dict[str, Callable[[], Awaitable[int]]] = {
    "http.server": _with_http_server,
    "h11": _with_h11,
    "aiohttp": _with_aiohttp,
}
_exit_stack = contextlib.AsyncExitStack()


def _resident_mib() -> float:
    """Does what `common.resident_mib` does. Importing that module would load more than the server does."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


async def _added_mib(library: str) -> float:
    for module in ("deviceapi_server.app.startup", "prometheus_client"):
        importlib.import_module(module)
    before = _resident_mib()
    assert not {"h11", "aiohttp"} & sys.modules.keys()
    async with _exit_stack:
        port = await LIBRARIES[library]()
        for _ in range(_REQUESTS):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"GET /healthz HTTP/1.0\r\n\r\n")
            assert b" 200 " in await reader.read()
            writer.close()
        return _resident_mib() - before


def _median_of_samples(library: str) -> float:
    command = [sys.executable, "-m", "benchmarks.http_servers", library]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(_SAMPLES))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(asyncio.run(_added_mib(sys.argv[1])))
    else:
        print(json.dumps({library: _median_of_samples(library) for library in LIBRARIES}))
