"""The controller's own metrics, which its manager serves beside the SDK's."""

from prometheus_client import Counter, Gauge

SILENT_NODES = Gauge("device_api_controller_silent_nodes", "Nodes whose agent's Lease has expired, or is gone")
MARKED = Counter("device_api_controller_marked", "Objects that were marked Unknown", ["kind"])
REFUSALS = Counter("device_api_controller_refusals", "Requests that the cluster refused", ["kind"])
