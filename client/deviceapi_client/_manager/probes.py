"""A manager's /metrics, /healthz and /readyz."""

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from deviceapi.internal.runtime.probes import ProbeEndpoints, Probes
from deviceapi_client._clientset import Clientset
from deviceapi_client.metrics import instrument


class ManagerProbes(ProbeEndpoints):
    def __init__(self, clientset: Clientset) -> None:
        self._clientset = clientset
        self._registry = CollectorRegistry()
        instrument(clientset, self._registry)
        self.has_started = False

    def metrics_text(self) -> bytes:
        """The default registry has the process's metrics, and the user's own."""
        return generate_latest(self._registry) + generate_latest(REGISTRY)

    def probes(self) -> Probes:
        statistics = self._clientset.statistics()
        problems = {"start": "" if self.has_started else "the manager is starting"}
        for each in statistics.informers:
            if not problems.get(name := f"informer {each.kind}"):
                problems[name] = "" if each.connected else each.problem or "it is connecting"
        for controller in statistics.controllers:
            problems[f"controller {controller.name}"] = "" if controller.has_synced else "its sources have not synced"
        return Probes(problems, is_ready=not any(problems.values()))
