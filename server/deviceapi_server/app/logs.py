"""Sets up logging, as text or JSON. Every message stays on one line, whatever a client put in it."""

import logging
from datetime import UTC, datetime

from deviceapi.internal.runtime.text import printable, printable_json

_FIELDS = ("gpu", "ready", "reason")


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{_time(record)} {record.levelname:<7} {printable(record.message)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        entry |= {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return printable_json(entry)


def _should_log(record: logging.LogRecord) -> bool:
    """Drops the traceback that gRPC logs when a client disconnects mid-response, which could flood the log."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


def configure_logging(format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_should_log)
    handler.setFormatter(_Json() if format == "json" else _Text())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
