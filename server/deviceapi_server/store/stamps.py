"""Enough of a database's files to tell that something has touched them."""

import os
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """All zero for a file that is not there, or cannot be reached."""

    inode: int = 0
    size: int = 0
    modified: int = 0


class Stamps(NamedTuple):
    database: Stamp
    wal: Stamp


def stamps_of(database: Path) -> Stamps:
    return Stamps(stamp_of(database), stamp_of(f"{database}-wal"))


def stamp_of(path: Path | str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116 (each commit comes here, and pathlib costs several times as much)
    except OSError:
        return Stamp()
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
