"""Log-once warnings, for loops that find the same problems on every pass."""

import logging
from collections.abc import Iterable


class StandingWarnings:
    """Logs each warning when it first appears, and again only after it has gone away and come back."""

    def __init__(self, log: logging.Logger, template: str = "%s", level: int = logging.WARNING) -> None:
        self._log = log
        self._template = template
        self._level = level
        self._current: list[str] = []

    @property
    def text(self) -> str:
        """The current warnings on one line, or an empty string if there are none."""
        return "; ".join(self._current)

    def clear(self) -> None:
        self._current = []

    def update(self, warnings: Iterable[str]) -> None:
        """Replaces the current warnings, and logs those that are new."""
        earlier = self._current
        self._current = list(warnings)
        for warning in self._current:
            if warning not in earlier:
                self._log.log(self._level, self._template, warning)
