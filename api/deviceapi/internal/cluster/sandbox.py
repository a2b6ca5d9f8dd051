"""Keeps a process away from real clusters while a fake is open. Only `deviceapi_fake` turns it on."""

import contextlib
import ipaddress
import os
from urllib.parse import urlsplit

from deviceapi.errors import Invalid

ADVICE = "test it on a FakeCluster, or name a test cluster with deviceapi_fake.allow_cluster()"

allowed_servers: frozenset[str] | None = None
"""The URLs of the only API servers that may be reached. It is None unless a fake is open."""

SERVERS_VARIABLE = "DEVICE_API_TEST_CLUSTERS"
"""It gives `allowed_servers` to child processes, joined by spaces. It is unset unless a fake is open."""


class ClusterRefused(Invalid, RuntimeError):
    """A test tried to reach a cluster that is neither a fake nor allowed. Commands print it as any `Invalid`."""


def check(url: str) -> None:
    """Raises `ClusterRefused` unless the URL, of an API server or of a request to one, may be reached."""
    url = url.partition("?")[0]
    if not _is_allowed(url):
        raise ClusterRefused(f"a fake is open, so the real cluster at {url} is refused; {ADVICE}")


def _is_allowed(url: str) -> bool:
    servers = allowed_servers
    if servers is None:
        # A child process cannot tell a test's own relay from a real cluster on loopback, so it lets both through.
        if SERVERS_VARIABLE not in os.environ or _is_loopback(urlsplit(url).hostname or ""):
            return True
        servers = frozenset(os.environ[SERVERS_VARIABLE].split())
    return any(f"{url}/".startswith(f"{server}/") for server in servers)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
