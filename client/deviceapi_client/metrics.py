"""Prometheus metrics for a clientset's calls, informers and controllers."""

import contextlib
from collections import Counter as Tally
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

from google.protobuf.message import Message
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from deviceapi.errors import ApiError
from deviceapi_client._clientset import Clientset
from deviceapi_client._statistics import ControllerStatistics, InformerStatistics
from deviceapi_client._transport.interceptors import Call, Interceptor

__all__ = ["instrument"]

_PREFIX = "device_api_client_"


def instrument(clientset: Clientset, registry: CollectorRegistry = REGISTRY) -> None:
    """Exports the clientset's metrics through `registry`, which can take one clientset."""
    clientset.add_interceptor(_CallMetrics(registry))
    registry.register(_StatisticsCollector(clientset))


class _CallMetrics(Interceptor):
    """This interceptor counts every call, and times the unary ones."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._calls = Counter(f"{_PREFIX}calls", "Calls that ended", ["kind", "verb", "code"], registry=registry)
        self._seconds = Histogram(
            f"{_PREFIX}call_seconds",
            "Time to an answer",
            ["kind", "verb"],
            buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10),
            registry=registry,
        )

    async def unary(self, call: Call, proceed: Callable[[Call], Awaitable[Message]]) -> Message:
        with self._counted(call), self._seconds.labels(call.kind, call.verb).time():
            return await proceed(call)

    async def stream(self, call: Call, proceed: Callable[[Call], AsyncIterator[Message]]) -> AsyncIterator[Message]:
        with self._counted(call):
            async for response in proceed(call):
                yield response

    @contextlib.contextmanager
    def _counted(self, call: Call) -> Iterator[None]:
        code = "CANCELLED"
        try:
            yield
            code = "OK"
        except ApiError as error:
            code = error.code
            raise
        finally:
            self._calls.labels(call.kind, call.verb, code).inc()


class _StatisticsCollector(Collector):
    """This collector turns the clientset's statistics into metrics at each scrape."""

    def __init__(self, clientset: Clientset) -> None:
        self._clientset = clientset

    def collect(self) -> Iterator[Metric]:
        statistics = self._clientset.statistics()
        yield from _informer_metrics(statistics.informers)
        yield from _controller_metrics(statistics.controllers)


_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]
_INFORMER_METRICS: list[tuple[_Family, str, str, Callable[[InformerStatistics], float]]] = [
    (GaugeMetricFamily, "connected", "Whether the watch is open", lambda each: each.connected),
    (GaugeMetricFamily, "staleness_seconds", "Time since the server was heard from", lambda each: each.staleness),
    (GaugeMetricFamily, "objects", "Objects in the cache", lambda each: each.objects),
    (GaugeMetricFamily, "backlog", "Changes that wait for handlers", lambda each: each.backlog),
    (CounterMetricFamily, "lists", "Lists, the first included", lambda each: each.lists),
]
_CONTROLLER_METRICS: list[tuple[_Family, str, str, Callable[[ControllerStatistics], float]]] = [
    (GaugeMetricFamily, "queue_depth", "Keys that wait for a worker", lambda each: each.queue.ready),
    (GaugeMetricFamily, "queue_delayed", "Keys that wait for a retry or requeue", lambda each: each.queue.delayed),
    (GaugeMetricFamily, "queue_running", "Keys being reconciled", lambda each: each.queue.running),
    (CounterMetricFamily, "reconcile_seconds", "Time spent reconciling", lambda each: each.reconcile_seconds),
    (GaugeMetricFamily, "reconciles_hung", "Reconciles that have run for too long", lambda each: each.hung),
    (CounterMetricFamily, "self_wakes", "Reconciles of keys that keep waking themselves", lambda each: each.self_wakes),
]


def _informer_metrics(informers: Sequence[InformerStatistics]) -> Iterator[Metric]:
    # Two factories may each have an informer of one selection, and a metric cannot have two rows with the same labels.
    by_labels = {
        (each.kind, ";".join(filter(None, (each.namespace, each.label_selector, each.field_selector)))): each
        for each in informers
    }
    for family, name, help, read in _INFORMER_METRICS:
        metric = family(f"{_PREFIX}informer_{name}", help, labels=["kind", "selection"])
        for labels, informer in by_labels.items():
            metric.add_metric(labels, read(informer))
        yield metric


def _controller_metrics(controllers: Sequence[ControllerStatistics]) -> Iterator[Metric]:
    """Yields the controllers' metrics, adding up those of controllers that share a name."""
    for family, name, help, read in _CONTROLLER_METRICS:
        metric = family(f"{_PREFIX}{name}", help, labels=["controller"])
        for label in dict.fromkeys(each.name for each in controllers):
            metric.add_metric([label], sum(read(each) for each in controllers if each.name == label))
        yield metric
    outcomes = Tally[tuple[str, str]]()
    for each in controllers:
        outcomes.update({(each.name, outcome): count for outcome, count in each.reconciles.items()})
    reconciles = CounterMetricFamily(f"{_PREFIX}reconciles", "Reconciles that ended", labels=["controller", "outcome"])
    for labels, count in outcomes.items():
        reconciles.add_metric(labels, count)
    yield reconciles
