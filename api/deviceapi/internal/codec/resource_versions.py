"""Resource versions as numbers. Users must not compare them: only our own server promises that they rise."""


def revision_of(version: str) -> int:
    """0 for a version that is not a number, which can then be compared with nothing."""
    return int(version) if version.isascii() and version.isdigit() else 0
