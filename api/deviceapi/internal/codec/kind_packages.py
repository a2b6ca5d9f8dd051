"""The error for a `--kind` package that does not load, which the server and device-ctl share."""

import contextlib
from collections.abc import Iterator

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import quote


@contextlib.contextmanager
def loading_kinds(package: str) -> Iterator[None]:
    """Raises Invalid if, inside the block, the package cannot be imported or lacks what is looked for."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        remedy = "name a package that device-codegen wrote, installed or on PYTHONPATH"
        raise Invalid(f"--kind {quote(package)}: {error}; {remedy}") from None
