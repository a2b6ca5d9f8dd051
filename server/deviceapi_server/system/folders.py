"""Helpers for folders that may not exist, and for files that other processes read."""

import contextlib
import os
import tempfile
from pathlib import Path


def names_in(folder: str | Path) -> list[str]:
    """Returns a folder's sorted entries, or an empty list if it is missing or unreadable."""
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 (it is polled, and pathlib costs several times as much)
    except OSError:
        return []


def replace_file(path: Path, data: bytes, mode: int) -> None:
    """Replaces a file atomically, so that neither a reader nor a power loss can see it half written."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o755)
    with contextlib.ExitStack() as cleanup:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".tmp", delete=False) as file:
            cleanup.callback(Path(file.name).unlink, missing_ok=True)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).chmod(mode)
        Path(file.name).replace(path)
