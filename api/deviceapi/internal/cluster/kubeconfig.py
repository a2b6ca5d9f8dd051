"""What kubectl makes of its files and variables, where the `kubernetes` package differs."""

import contextlib
import os
import urllib.request
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit

import yaml


def current_context(paths: str) -> str | None:
    """Of several `existing` files, kubectl obeys the first that names one, and the `kubernetes` package the last."""
    contexts = (_content_of(Path(path)).get("current-context") for path in paths.split(os.pathsep))
    return next((str(context) for context in contexts if context), None)


def existing(paths: str) -> str:
    """kubectl passes over files that are empty or not there in silence. Raises ValueError if all are."""
    files = (Path(path).expanduser() for path in paths.split(os.pathsep))
    if found := [str(file) for file in files if file.is_file() and _content_of(file)]:
        return os.pathsep.join(found)
    raise ValueError(f"there is no file {paths}, or it is empty")


def _content_of(file: Path) -> dict[str, object]:
    with file.open("rb") as stream:  # So that an error names it.
        return yaml.safe_load(stream) or {}


def is_in_a_range_with_no_proxy(url: str) -> bool:
    """Go takes ranges such as 10.96.0.0/12 in $NO_PROXY. aiohttp takes only names and single addresses."""
    for entry in urllib.request.getproxies().get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ip_address(urlsplit(url).hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return False
