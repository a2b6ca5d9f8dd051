"""The interfaces through which the server runs its parts, and they report their problems and metrics."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Statistic(NamedTuple):
    """A snapshot of one metric."""

    name: str
    help: str
    labels: tuple[str, ...]
    values: Mapping[tuple[str, ...], float]
    """The samples, keyed by their label values."""
    is_counter: bool = False
    has_exact_name: bool = False
    """Whether it imitates another exporter's metric, and so gets neither our prefix nor a counter's `_total`."""


def failing(problems: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Joins each check's problems, and leaves out the checks that have none."""
    joined = {check: "; ".join(filter(None, texts)) for check, texts in problems.items()}
    return {check: problem for check, problem in joined.items() if problem}


class Part:
    """A component that the server runs and monitors. Subclasses override only the methods that they need."""

    async def run(self) -> None:
        """Runs until it is cancelled. An exception ends the server."""

    def problems(self) -> Mapping[str, str]:
        """Returns this part's checks by name, each with what is wrong and what to do, or "" if it passes."""
        return {}

    async def before_statistics(self) -> None:
        """Fetches any data that only a metrics scrape needs."""

    def statistics(self) -> Iterable[Statistic]:
        return ()


class Recorder:
    """Counts calls, commits and allocations as they happen.

    This base class records nothing. `PrometheusRecorder` overrides it, so prometheus_client is loaded only if metrics
    are on.
    """

    def call(self, kind: str, verb: str, code: str, seconds: float | None) -> None:
        """Records a finished Device API call. `seconds` is None for a watch, whose duration means nothing."""

    def commit(self, seconds: float) -> None:
        """Records a group of writes that reached the disk."""

    def expect_allocations(self, resource: str) -> None:
        """Starts a resource's counts at zero, since Prometheus sees no increase in a counter's first value."""

    def allocation(self, resource: str, code: str) -> None:
        """Records an answer to the kubelet's Allocate."""
