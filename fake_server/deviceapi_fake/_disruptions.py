"""The fake cluster's disruption budgets: the controller that keeps their status, and the check of an eviction."""

import math
from http import HTTPStatus

from deviceapi_fake._cluster_store import Change, ClusterStore, Document, Key, Refusal

_BUDGETS = "poddisruptionbudgets"


class DisruptionBudgets:
    """A real cluster asks the pods' owners how many they want. Here that is the most that a budget has had at once."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store
        self._expected_pods: dict[str, int] = {}
        store.on_change.append(self._update_statuses)

    def check_eviction(self, key: Key) -> None:
        """Raises the API server's refusal, if a budget forbids the pod's eviction."""
        pod = self._store.get(key)
        phase = pod.get("status", {}).get("phase")
        if "deletionTimestamp" in pod["metadata"] or phase in ("Pending", "Succeeded", "Failed"):
            return
        budgets = {at: each for at, each in self._store.all_of(_BUDGETS, key.namespace).items() if _covers(each, pod)}
        if len(budgets) > 1:
            raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "", "the pod has more than one PodDisruptionBudget")
        for at, budget in budgets.items():
            status = budget["status"]
            healthy, desired = status["currentHealthy"], status["desiredHealthy"]
            # A pod that is not ready serves nobody, so it may go while there are enough that are.
            may_go_unready = healthy >= desired > 0 or budget["spec"].get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
            if not (status["disruptionsAllowed"] or (may_go_unready and not _is_healthy(pod))):
                refusal = Refusal(HTTPStatus.TOO_MANY_REQUESTS, "TooManyRequests", "a disruption budget forbids it")
                message = f"The disruption budget {at.name} needs {desired} healthy pods, and has {healthy}"
                refusal.status["details"] = {"causes": [{"reason": "DisruptionBudget", "message": message}]}
                raise refusal

    def _update_statuses(self, change: Change) -> None:
        if change.key.plural in ("pods", _BUDGETS):
            for key in self._store.all_of(_BUDGETS, change.key.namespace):
                self._store.patch(key, {"status": self._status_of(key)}, of_status=True)

    def _status_of(self, key: Key) -> Document:
        budget = self._store.get(key)
        spec = budget.get("spec", {})
        uid = budget["metadata"]["uid"]
        pods = [pod for pod in self._store.all_of("pods", key.namespace).values() if _covers(budget, pod)]
        healthy = sum(map(_is_healthy, pods))
        expected = max(self._expected_pods.get(uid, 0), sum("deletionTimestamp" not in pod["metadata"] for pod in pods))
        self._expected_pods[uid] = expected
        if "maxUnavailable" in spec:
            desired = max(expected - _number_of(spec["maxUnavailable"], expected), 0)
        elif "minAvailable" in spec:
            desired = _number_of(spec["minAvailable"], expected)
        else:
            desired = expected = 0
        allowed = max(healthy - desired, 0) if expected else 0
        return {
            "currentHealthy": healthy,
            "desiredHealthy": desired,
            "expectedPods": expected,
            "disruptionsAllowed": allowed,
        }


def _number_of(amount: int | str, total: int) -> int:
    """A percentage is rounded up."""
    return amount if isinstance(amount, int) else math.ceil(int(amount.removesuffix("%")) * total / 100)


def _is_healthy(pod: Document) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    is_ready = any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)
    return is_ready and "deletionTimestamp" not in pod["metadata"]


def _covers(budget: Document, pod: Document) -> bool:
    """An empty selector matches every pod of the namespace, and a missing one matches none."""
    selector = budget.get("spec", {}).get("selector")
    labels = pod["metadata"].get("labels", {})
    if selector is None or not selector.get("matchLabels", {}).items() <= labels.items():
        return False
    return all(_matches(term, labels.get(term["key"])) for term in selector.get("matchExpressions", ()))


def _matches(term: Document, value: str | None) -> bool:
    operator = term["operator"]
    is_found = value in term["values"] if operator in ("In", "NotIn") else value is not None
    return is_found if operator in ("In", "Exists") else not is_found
