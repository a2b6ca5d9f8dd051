"""A Kubernetes API server's refusals, as our errors."""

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
    """Any other status, such as 429 or 503, may pass."""
    return _ERRORS.get(status, Unavailable)
