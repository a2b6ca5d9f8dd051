"""Reads kubeconfig files and proxy variables as kubectl does, where the `kubernetes` package differs."""

import contextlib
import os
import urllib.request
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit

import yaml


def current_context(paths: str) -> str | None:
    """Returns the current context of the first file that names one. The `kubernetes` package would take the last."""
    contexts = (_content_of(Path(path)).get("current-context") for path in paths.split(os.pathsep))
    return next((str(context) for context in contexts if context), None)


def existing_files(paths: str) -> str:
    """Returns the paths without missing and empty files, which kubectl skips. Raises ValueError if none is left."""
    files = (Path(path).expanduser() for path in paths.split(os.pathsep))
    if found := [str(file) for file in files if file.is_file() and _content_of(file)]:
        return os.pathsep.join(found)
    raise ValueError(f"there is no file {paths}, or it is empty")


def _content_of(file: Path) -> dict[str, object]:
    with file.open("rb") as stream:  # Given a stream, the YAML parser names the file in its errors.
        return yaml.safe_load(stream) or {}


def is_in_no_proxy_range(url: str) -> bool:
    """Returns whether the URL's host is in a range of $NO_PROXY, such as 10.96.0.0/12.

    Go's clients accept such ranges, but aiohttp accepts only names and single addresses.
    """
    for entry in urllib.request.getproxies().get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ip_address(urlsplit(url).hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return False
