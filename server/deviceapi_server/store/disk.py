"""What the store asks of the place where it keeps its objects."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from deviceapi.keys import ObjectKey


class DiskError(Exception):
    """A commit failed, and a later one may succeed."""


class ContentsLost(DiskError):
    """What was committed is no longer where the next start would look."""


class OutcomeUnknown(DiskError):
    """A commit was not confirmed, and may have reached the disk all the same."""


class Damaged(Exception):
    """What is on the disk is not what was last committed."""


class Row(NamedTuple):
    resource: str
    key: ObjectKey
    data: bytes | None
    """None deletes the object."""


class Contents(NamedTuple):
    revision: int
    rows: list[Row]


class Salvage(NamedTuple):
    """What could be recovered from a damaged disk."""

    rows: list[Row]
    has_every_verdict: bool
    """Whether the rows are known to hold all that keeps a GPU out of service."""


class Disk(Protocol):
    """Its methods block, and are all called from one thread."""

    def load(self) -> Contents | None:
        """What was last committed, or None for a new store. Raises Damaged."""

    def salvage(self) -> Salvage:
        """Recovers what it can from damaged contents, which count as lost until `restore` has replaced them."""

    def commit(self, revision: int, rows: Sequence[Row]) -> None:
        """Makes all of the rows durable, or raises DiskError."""

    def check(self) -> None:
        """Raises ContentsLost, as `commit` then does too, until `restore` has succeeded."""

    def restore(self, revision: int, rows: Sequence[Row]) -> None:
        """Begins again with these rows alone, or raises DiskError."""

    def close(self) -> None: ...
