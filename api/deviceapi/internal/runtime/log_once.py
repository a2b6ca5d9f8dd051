"""Keeps a loop that meets the same problem on every pass from filling the log."""

import logging


class LogOnce:
    """Logs a message only if it differs from the previous one."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._previous: str | None = None

    def log(self, level: int, message: str) -> None:
        if message != self._previous:
            self._logger.log(level, "%s", message)
        self._previous = message

    def reset(self) -> None:
        """Marks the problem as over, so that it is logged again if it returns."""
        self._previous = None
