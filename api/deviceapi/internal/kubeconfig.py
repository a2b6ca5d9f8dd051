"""What kubectl makes of its files, where the `kubernetes` package differs."""

import os
from pathlib import Path

import yaml


def current_context(paths: str) -> str | None:
    """Of several files, kubectl obeys the first that names one. The `kubernetes` package would take the last."""
    files = (Path(path).expanduser() for path in paths.split(os.pathsep))
    documents = (yaml.safe_load(file.read_bytes()) or {} for file in files if file.is_file())
    return next(filter(None, (document.get("current-context") for document in documents)), None)


def existing(paths: str) -> str:
    """kubectl passes over files that are not there in silence. Raises ValueError if none is."""
    if found := [path for path in paths.split(os.pathsep) if Path(path).expanduser().is_file()]:
        return os.pathsep.join(found)
    raise ValueError(f"there is no file {paths}")
