"""Maps a Kubernetes API server's HTTP statuses to our errors."""

from http import HTTPStatus

from deviceapi.errors import ApiError, Conflict, Expired, Forbidden, Invalid, NotFound, Unavailable

_ERRORS: dict[int | None, type[ApiError]] = {
    HTTPStatus.BAD_REQUEST: Invalid,
    HTTPStatus.UNAUTHORIZED: Forbidden,
    HTTPStatus.FORBIDDEN: Forbidden,
    HTTPStatus.NOT_FOUND: NotFound,
    HTTPStatus.CONFLICT: Conflict,
    HTTPStatus.GONE: Expired,
    HTTPStatus.UNPROCESSABLE_ENTITY: Invalid,
}


def error_for(status: int | None) -> type[ApiError]:
    """Returns the error class for a status. An unlisted one, such as 429 or 503, is `Unavailable` and worth a retry."""
    return _ERRORS.get(status, Unavailable)
