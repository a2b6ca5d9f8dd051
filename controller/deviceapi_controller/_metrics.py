"""The controller's own metrics, which its manager serves beside the SDK's."""

from collections.abc import Iterable

from prometheus_client import Counter, Gauge

SILENT_NODES = Gauge("device_api_controller_silent_nodes", "Nodes whose agent's Lease has expired, or is gone")
MARKED = Counter("device_api_controller_marked", "Objects that were marked Unknown", ["kind"])
REFUSALS = Counter("device_api_controller_refusals", "Requests that the cluster refused", ["kind"])


def start_at_zero(kinds: Iterable[str]) -> None:
    """Makes these kinds' series, since Prometheus sees no increase in a counter's first value."""
    for kind in kinds:
        MARKED.labels(kind)
        REFUSALS.labels(kind)
