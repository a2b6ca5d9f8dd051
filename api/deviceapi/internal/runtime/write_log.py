"""Notes which versions of objects a reconcile has written, by whichever client, so that their echoes are recognised."""

from contextvars import ContextVar
from typing import NamedTuple

MAX_VERSIONS = 10_000
DELETED = "deleted"


class Version(NamedTuple):
    """One state of an object. A write's response and its watch event have the same one."""

    name: str
    resource_version: str
    """It is `DELETED` for a deletion, whose response need not have a version."""


current: ContextVar[set[Version] | None] = ContextVar("write_log", default=None)
"""This is set for each reconcile, and every task that the reconcile starts inherits it."""


def note_write(name: str, resource_version: str) -> None:
    written = current.get()
    if written is not None and len(written) < MAX_VERSIONS:
        written.add(Version(name, resource_version))
