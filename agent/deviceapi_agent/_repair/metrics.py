"""Exports repair's metrics. Each GPU's current step is in the server's `gpu_condition` instead."""

import contextlib
from collections.abc import Iterator

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from deviceapi.internal.fleet import repairs
from deviceapi_agent._repair.gpu_repair import REPAIR_EVENT_REASONS
from deviceapi_agent._repair.repairer import Repairer

# Prometheus sees no increase in a counter's first value, so each step and each event starts at zero.
_STEPS = (
    repairs.WAITING,
    repairs.WAITING_FOR_IDLE,
    repairs.DRAINING,
    repairs.RESETTING,
    repairs.BURNING_IN,
    repairs.RECOVERING,
    repairs.REBOOT_REQUESTED,
    repairs.AWAITING_MONITOR,
    repairs.NEEDS_PERSON,
    repairs.DRY_RUN,
)


@contextlib.contextmanager
def exported(repairer: Repairer, node: str) -> Iterator[None]:
    metrics = _Metrics(repairer, node)
    REGISTRY.register(metrics)
    try:
        yield
    finally:
        REGISTRY.unregister(metrics)


class _Metrics(Collector):
    def __init__(self, repairer: Repairer, node: str) -> None:
        self._repairer = repairer
        self._node = node

    def collect(self) -> Iterator[Metric]:
        brake = self._repairer.brake
        stopped = GaugeMetricFamily("device_api_repair_stopped", "Whether all repair is stopped", labels=["node", "by"])
        for stop in ("paused", "tripped"):
            if brake.is_followed or stop in brake.stops:  # Without a watch, a 0 might be stale.
                stopped.add_metric([self._node, stop], stop in brake.stops)
        yield stopped
        steps = CounterMetricFamily("device_api_repair_steps", "Steps and events of repairs", labels=["node", "step"])
        for step, count in (dict.fromkeys((*_STEPS, *REPAIR_EVENT_REASONS), 0) | self._repairer.step_counts).items():
            steps.add_metric([self._node, step], count)
        yield steps
