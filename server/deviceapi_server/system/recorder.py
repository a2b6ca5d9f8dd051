"""The interface through which the server counts calls, commits and allocations."""


class Recorder:
    """Records nothing. `PrometheusRecorder` overrides it, so prometheus_client is loaded only if metrics are on."""

    def call(self, kind: str, verb: str, code: str, seconds: float | None) -> None:
        """Records a finished Device API call. `seconds` is None for a watch, whose duration means nothing."""

    def commit(self, seconds: float) -> None:
        """Records a group of writes that reached the disk."""

    def allocation(self, resource: str, code: str) -> None:
        """Records an answer to the kubelet's Allocate."""
