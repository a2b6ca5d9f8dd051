"""Resource versions as numbers."""


def revision_of(version: str) -> int:
    """0 for a version that is not a number, which can then be compared with nothing."""
    return int(version) if version.isascii() and version.isdigit() else 0
