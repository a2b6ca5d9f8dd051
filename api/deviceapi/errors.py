"""Every error that a call can end in.

They form this hierarchy::

    ApiError
    ├── NotFound
    ├── AlreadyExists
    ├── Conflict
    ├── Expired
    ├── Invalid
    ├── Forbidden
    ├── FailedPrecondition
    ├── Unimplemented
    └── Unavailable
        └── DeadlineExceeded (also a TimeoutError)
"""

from typing import ClassVar

__all__ = [
    "AlreadyExists",
    "ApiError",
    "Conflict",
    "DeadlineExceeded",
    "Expired",
    "FailedPrecondition",
    "Forbidden",
    "Invalid",
    "NotFound",
    "Unavailable",
    "Unimplemented",
]


class ApiError(Exception):
    """This is the base of every error here. It is raised itself when the server fails in an unforeseen way."""

    code: ClassVar[str] = "INTERNAL"
    """The name of the gRPC status that carries this error."""


class NotFound(ApiError):
    """There is no such object."""

    code = "NOT_FOUND"


class AlreadyExists(ApiError):
    """An object of that name exists."""

    code = "ALREADY_EXISTS"


class Conflict(ApiError):
    """The object has changed since the version that the write named. Read it again and retry."""

    code = "ABORTED"


class Expired(ApiError):
    """The server cannot watch from that version. List again."""

    code = "OUT_OF_RANGE"


class Invalid(ApiError):
    """The request breaks a rule. Retrying it unchanged will not help."""

    code = "INVALID_ARGUMENT"


class Forbidden(ApiError):
    """The caller may not do that: the socket is read-only, the object is the server's, or a quota is used up."""

    code = "PERMISSION_DENIED"


class FailedPrecondition(ApiError):
    """The device's state does not allow it, as when a fault is cleared on a GPU that is still broken."""

    code = "FAILED_PRECONDITION"


class Unimplemented(ApiError):
    """This server does not have that kind or verb."""

    code = "UNIMPLEMENTED"


class Unavailable(ApiError):
    """The server cannot be reached or cannot serve the call now. A write may or may not have happened."""

    code = "UNAVAILABLE"


class DeadlineExceeded(Unavailable, TimeoutError):
    """The timeout ran out first."""

    code = "DEADLINE_EXCEEDED"
