"""Hooks around every call."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from google.protobuf.message import Message

from deviceapi.runtime import Kind


@dataclass(kw_only=True)
class Call:
    """A call is one RPC, as interceptors see it. They may change `request`, `timeout` and `metadata`."""

    kind: str
    """The kind's name, such as Gpu."""
    verb: str
    """The client's method, such as set_condition."""
    name: str
    """The object's name. It is empty for a list or watch."""
    method: str
    """The gRPC method's full path."""
    request: Message
    timeout: float | None
    metadata: list[tuple[str, str]] = field(default_factory=list)
    schema: Kind | None = field(default=None, repr=False)
    """The kind's description, for the transport."""


class Interceptor:
    """An interceptor wraps every call. Override either method. Errors arrive as those of `deviceapi.errors`."""

    async def unary(self, call: Call, proceed: Callable[[Call], Awaitable[Message]]) -> Message:
        """Runs around a call with one response."""
        return await proceed(call)

    def stream(self, call: Call, proceed: Callable[[Call], AsyncIterator[Message]]) -> AsyncIterator[Message]:
        """Runs around a watch. Write it as an async generator; a message may hold many events, or none."""
        return proceed(call)
