"""What kubectl makes of its files, where the `kubernetes` package differs."""

import os
from pathlib import Path

import yaml


def current_context(paths: str) -> str | None:
    """Of several files, kubectl obeys the first that names one. The `kubernetes` package would take the last."""
    files = (Path(path).expanduser() for path in paths.split(os.pathsep))
    documents = (yaml.safe_load(file.read_bytes()) or {} for file in files if file.is_file())
    return next(filter(None, (document.get("current-context") for document in documents)), None)
