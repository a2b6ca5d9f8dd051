"""Finds the sockets through which this container can ask about its devices."""

import os
from pathlib import Path

from deviceapi.errors import Invalid, Unavailable
from deviceapi.internal.runtime.addresses import (
    DEFAULT_TARGET,
    POD_FOLDER,
    POD_SOCKET_NAME,
    READ_ONLY_FOLDER,
    READ_ONLY_TARGET,
    TARGET_VARIABLE,
    socket_path,
)
from deviceapi.internal.vocabulary import SHARED_TARGET_VARIABLE


def find_sockets(target: str | os.PathLike[str] | None, root: Path) -> list[Path]:
    """A container has a socket of its own for each resource or claim. Any other socket shows the whole node."""
    if not target and (own := sorted((root / POD_FOLDER.relative_to("/")).glob("*"))):
        return [folder / POD_SOCKET_NAME for folder in own]
    usual = next((each for each in (READ_ONLY_TARGET, DEFAULT_TARGET) if socket_path(each).parent.exists()), None)
    given = target or os.environ.get(TARGET_VARIABLE) or os.environ.get(SHARED_TARGET_VARIABLE) or usual
    if given is None:
        raise Unavailable(
            "this container has no socket of the Device API; start the server with --share-api-with-pods, "
            f"or mount its read-only folder at {READ_ONLY_FOLDER}"
        )
    try:
        return [socket_path(os.fspath(given))]
    except ValueError as error:
        raise Invalid(str(error)) from None
