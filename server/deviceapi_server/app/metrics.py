"""Prometheus metrics. Counts are recorded as things happen, and states are read at each scrape."""

import functools
import itertools
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from deviceapi.errors import FailedPrecondition, Forbidden, Invalid, NotFound, Unavailable
from deviceapi.internal.runtime.text import printable
from deviceapi_server.system.parts import Recorder, Statistic

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_ALLOCATION_CODES = ("OK", *(error.code for error in (FailedPrecondition, Forbidden, Invalid, NotFound, Unavailable)))


class PrometheusRecorder(Recorder):
    """Records calls, commits and allocations in Prometheus counters and histograms."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self._calls = Counter("device_api_calls", "Device API calls", ["kind", "verb", "code"], registry=registry)
        self._call_seconds = Histogram(
            "device_api_call_seconds", "Time to answer a call", ["kind", "verb"], buckets=_SECONDS, registry=registry
        )
        self._commit_seconds = Histogram(
            "device_api_commit_seconds", "Time to put a group of writes on disk", buckets=_SECONDS, registry=registry
        )
        self._allocations = Counter(
            "device_api_allocations", "The kubelet's Allocate calls", ["resource", "code"], registry=registry
        )

    def call(self, kind: str, verb: str, code: str, seconds: float | None) -> None:
        self._calls.labels(kind, verb, code).inc()
        if seconds is not None:
            self._call_seconds.labels(kind, verb).observe(seconds)

    def commit(self, seconds: float) -> None:
        self._commit_seconds.observe(seconds)

    def expect_allocations(self, resource: str) -> None:
        for code in _ALLOCATION_CODES:
            self._allocations.labels(resource, code)

    def allocation(self, resource: str, code: str) -> None:
        self._allocations.labels(resource, code).inc()


def _label_value(text: str) -> str:
    """Escapes control characters, except for line breaks, which the exposition format escapes itself."""
    return "\n".join(map(printable, text.split("\n")))


class StateCollector(Collector):
    """Converts the parts' `Statistic` snapshots into Prometheus metric families for one scrape."""

    def __init__(self, statistics: Iterable[Statistic]) -> None:
        self._statistics = statistics

    def collect(self) -> Iterable[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for statistic in self._statistics:
            kind = CounterMetricFamily if statistic.is_counter else GaugeMetricFamily
            new = kind(f"device_api_{statistic.name}", statistic.help, labels=statistic.labels)
            family = families.setdefault(statistic.name, new)  # Two parts may report samples of the same metric.
            for labels, value in statistic.values.items():
                family.add_metric(list(map(_label_value, labels)), value)
        return families.values()


def exactly_named_text(statistics: Iterable[Statistic]) -> bytes:
    """Writes metrics in Prometheus's text format, since prometheus_client would add `_total` to a counter's name."""
    families: dict[str, list[str]] = {}
    for statistic in statistics:
        name = statistic.name
        kind = "counter" if statistic.is_counter else "gauge"
        lines = families.setdefault(name, [f"# HELP {name} {statistic.help}\n", f"# TYPE {name} {kind}\n"])
        for labels, value in statistic.values.items():
            lines.append(f"{name}{{{_labels_text(statistic.labels, labels)}}} {float(value)}\n")
    return "".join(itertools.chain.from_iterable(families.values())).encode()


@functools.lru_cache(maxsize=256)  # All of a device's metrics have the same labels.
def _labels_text(names: tuple[str, ...], values: tuple[str, ...]) -> str:
    escaped = (_label_value(value).translate(_ESCAPES) for value in values)
    return ",".join(f'{name}="{value}"' for name, value in zip(names, escaped, strict=True))
