"""The interface that every part of the server implements, for the wiring, the probes and the metrics."""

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
