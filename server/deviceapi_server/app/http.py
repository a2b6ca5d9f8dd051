"""Supplies the server's /metrics, /healthz and /readyz."""

import contextlib
import logging
from collections.abc import AsyncIterator

from prometheus_client import generate_latest

from deviceapi.internal.runtime.probes import ProbeEndpoints, Probes, serving
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.app.metrics import PrometheusRecorder, StateCollector
from deviceapi_server.node.kinds.gpu_node import unready_checks
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.parts import Part, Statistic

log = logging.getLogger(__name__)


class ServerProbes(ProbeEndpoints):
    """The server's metrics and health checks.

    The port opens before the store does. Until `show` is called, the probes report that the store is being opened.
    """

    def __init__(self) -> None:
        self.recorder = PrometheusRecorder()
        self._server: Part | None = None

    def show(self, server: Part) -> None:
        """Reports on this server from now on."""
        self._server = server

    def metrics_text(self) -> bytes:
        states = StateCollector(self.run_on_loop(self._statistics()))
        return generate_latest(self.recorder.registry) + generate_latest(states)

    def probes(self) -> Probes:
        problems = self._server.problems() if self._server else {"store": "it is being opened"}
        return Probes(problems, is_ready=not unready_checks(problems))

    async def _statistics(self) -> list[Statistic]:
        if self._server is None:
            return []
        await self._server.before_statistics()
        return [statistic async for statistic in Pacer().paced(self._server.statistics())]


@contextlib.asynccontextmanager
async def serving_metrics(address: tuple[str, int]) -> AsyncIterator[ServerProbes]:
    endpoints = ServerProbes()
    async with contextlib.AsyncExitStack() as stack:
        try:
            port = await stack.enter_async_context(serving(endpoints, address))
        except OSError as error:
            raise SetupError(
                f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}; "
                "choose another --metrics-bind-address"
            ) from None
        log.info("Serving metrics and probes on port %d", port)
        yield endpoints
