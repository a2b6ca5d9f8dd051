"""Supplies the server's /metrics, /healthz and /readyz."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator

from prometheus_client import generate_latest

from deviceapi.internal.runtime.probes import ProbeEndpoints, Probes, serving
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.app.metrics import PrometheusRecorder, StateCollector, exactly_named_text
from deviceapi_server.node.kinds.gpu_node import unready_checks
from deviceapi_server.node.model.dcgm_statistics import DCGM_HOLDER_LABELS
from deviceapi_server.node.model.gpu_statistics import HOLDER_LABELS
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.parts import Part, Statistic

log = logging.getLogger(__name__)

_TENANTS_LABELS = frozenset((*HOLDER_LABELS, *DCGM_HOLDER_LABELS))


class ServerProbes(ProbeEndpoints):
    """The server's metrics and health checks.

    The port opens before the store does. Until `show` is called, the probes report that the store is being opened.
    """

    def __init__(self, *, names_holders: bool) -> None:
        self._names_holders = names_holders
        self.recorder = PrometheusRecorder()
        self._server: Part | None = None

    def show(self, server: Part) -> None:
        """Reports on this server from now on."""
        self._server = server

    def metrics_text(self) -> bytes:
        statistics = self.run_on_loop(self._statistics())
        states = StateCollector(each for each in statistics if not each.has_exact_name)
        imitations = exactly_named_text(each for each in statistics if each.has_exact_name)
        return generate_latest(self.recorder.registry) + generate_latest(states) + imitations

    def probes(self) -> Probes:
        problems = self._server.problems() if self._server else {"store": "it is being opened"}
        if problems.get("claims") and not self._names_holders:  # It is the one check that names a tenant's object.
            problems = {**problems, "claims": "a claim's CDI spec cannot be written; run device-ctl doctor"}
        return Probes(problems, is_ready=not unready_checks(problems))

    async def _statistics(self) -> list[Statistic]:
        if self._server is None:
            return []
        await self._server.before_statistics()
        statistics = [statistic async for statistic in Pacer().paced(self._server.statistics())]
        return statistics if self._names_holders else list(map(_without_holder_names, statistics))


def _without_holder_names(statistic: Statistic) -> Statistic:
    """Empties those labels, so that a query of how much is held works as before."""
    if _TENANTS_LABELS.isdisjoint(statistic.labels):
        return statistic
    sums = defaultdict[tuple[str, ...], float](float)
    for labels, value in statistic.values.items():
        named = zip(statistic.labels, labels, strict=True)
        sums[tuple("" if name in _TENANTS_LABELS else label for name, label in named)] += value
    return statistic._replace(values=sums)


@contextlib.asynccontextmanager
async def serving_metrics(address: tuple[str, int], *, names_holders: bool) -> AsyncIterator[ServerProbes]:
    endpoints = ServerProbes(names_holders=names_holders)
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
