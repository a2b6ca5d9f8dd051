"""Supplies a manager's /metrics, /healthz and /readyz."""

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from deviceapi.internal.runtime.probes import ProbeEndpoints, Probes
from deviceapi_client._clientset import Clientset
from deviceapi_client.metrics import instrument


class ManagerProbes(ProbeEndpoints):
    """A manager's metrics and health checks.

    It is ready once its informers are connected and its controllers have synced.
    """

    def __init__(self, clientset: Clientset) -> None:
        self._clientset = clientset
        self._registry = CollectorRegistry()
        instrument(clientset, self._registry)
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
        return Probes(problems, is_ready=not any(problems.values()))
