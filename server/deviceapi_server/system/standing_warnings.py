"""Warnings from a loop, which finds the same things wrong at each round."""

import logging
from collections.abc import Iterable


class StandingWarnings:
    """Logs each warning when it arises, and not again while it stands."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._standing: list[str] = []

    def update(self, warnings: Iterable[str]) -> None:
        earlier = self._standing
        self._standing = list(warnings)
        for warning in self._standing:
            if warning not in earlier:
                self._log.warning("%s", warning)
