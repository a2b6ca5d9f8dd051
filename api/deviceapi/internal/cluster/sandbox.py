"""Keeps a process away from real clusters while a fake is open. Only `deviceapi_fake` turns it on."""

from deviceapi.errors import Invalid

ADVICE = "test it on a FakeCluster, or name a test cluster with deviceapi_fake.allow_cluster()"

allowed_servers: frozenset[str] | None = None
"""The URLs of the only API servers that may be reached. It is None unless a fake is open."""


class ClusterRefused(Invalid, RuntimeError):
    """A test tried to reach a cluster that is neither a fake nor allowed. Commands print it as any `Invalid`."""


def check(server: str) -> None:
    if allowed_servers is not None and server.rstrip("/") not in allowed_servers:
        raise ClusterRefused(f"a fake is open, so the real cluster at {server} is refused; {ADVICE}")
