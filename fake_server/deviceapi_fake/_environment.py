"""Changes the process's environment variables for as long as a fake needs it."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def using_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets each variable for the block, or unsets it for None. Unlike `mock.patch.dict`, it restores only these."""
    before = {name: os.environ.get(name) for name in variables}
    _assign(variables)
    try:
        yield
    finally:
        _assign(before)


def _assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
