"""What the wiring, the probes and the metrics know of each part of the server."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Statistic(NamedTuple):
    """One metric, as it stands now."""

    name: str
    help: str
    labels: tuple[str, ...]
    values: Mapping[tuple[str, ...], float]
    """By the labels' values."""
    is_counter: bool = False


class Part:
    """A piece of the server. It overrides those of these that it has a use for."""

    async def run(self) -> None:
        """Works until it is cancelled. An error ends the server."""

    def problems(self) -> Mapping[str, str]:
        """For each check that this part answers for, what is wrong and what to do. An empty text is a pass."""
        return {}

    async def before_statistics(self) -> None:
        """Fetches what is worth knowing only for a scrape."""

    def statistics(self) -> Iterable[Statistic]:
        return ()
