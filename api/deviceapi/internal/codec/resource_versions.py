"""Resource versions as numbers. Users must not compare them: only our own server promises that they rise."""

FROM_THE_CACHE = {"resourceVersion": "0"}
"""A list with this query reads the API server's cache, which may lag. Otherwise it may read every object from etcd."""


def revision_of(version: str) -> int:
    """Returns the version as a number, or 0 if it is not one and so cannot be compared."""
    return int(version) if version.isascii() and version.isdigit() else 0
