"""Supplies a manager's /metrics, /healthz and /readyz."""

from collections.abc import Iterator, Mapping

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from deviceapi.internal.runtime.probes import ProbeEndpoints, Probes
from deviceapi.internal.runtime.text import printable
from deviceapi.keys import ObjectKey
from deviceapi_client._clientset import Clientset
from deviceapi_client._manager.budget import ManagedBudget
from deviceapi_client.metrics import instrument


class ManagerProbes(ProbeEndpoints):
    """A manager's metrics and health checks.

    It is ready once its informers are connected and its controllers have synced. So is a replica that waits to lead,
    or a rolling update could never end.
    """

    def __init__(self, clientset: Clientset, budgets: Mapping[ObjectKey, ManagedBudget]) -> None:
        self._clientset = clientset
        self._registry = CollectorRegistry()
        instrument(clientset, self._registry)
        self._registry.register(_ManagerMetrics(clientset, budgets))
        self.has_started = False

    def metrics_text(self) -> bytes:
        """Returns the SDK's metrics and those of the default registry, which has the process's and the user's own."""
        return generate_latest(self._registry) + generate_latest(REGISTRY)

    def probes(self) -> Probes:
        statistics = self._clientset.statistics()
        problems = {"start": "" if self.has_started else "the manager is starting"}
        for informer in statistics.informers:
            name = f"informer {informer.kind}"
            if not problems.get(name):
                problems[name] = "" if informer.connected else informer.problem or "it is connecting"
        for controller in statistics.controllers:
            problems[f"controller {controller.name}"] = "" if controller.has_synced else "its sources have not synced"
        if election := statistics.election:
            role = "this replica leads" if election.is_leader else f"{printable(election.leader) or 'nobody'} leads"
            problems[f"leader election ({role})"] = election.problem
        return Probes(problems, is_ready=not any(problems.values()))


class _ManagerMetrics(Collector):
    """This collector shows who leads, and what the budgets have answered."""

    def __init__(self, clientset: Clientset, budgets: Mapping[ObjectKey, ManagedBudget]) -> None:
        self._clientset = clientset
        self._budgets = budgets

    def collect(self) -> Iterator[Metric]:
        leader = GaugeMetricFamily("device_api_client_leader", "Whether this replica leads", labels=["lease"])
        if election := self._clientset.statistics().election:
            leader.add_metric([election.lease], election.is_leader)
        yield leader
        answers = CounterMetricFamily(
            "device_api_client_budget_answers", "Actions allowed, and requests refused", labels=["budget", "answer"]
        )
        for key, budget in list(self._budgets.items()):
            for answer in ("allowed", "refused"):
                answers.add_metric([f"{key.namespace}/{key.name}", answer], budget.answers[answer])
        yield answers
