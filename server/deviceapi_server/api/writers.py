"""The writer's name, which conditions and events record. It comes from the user agent, and is not authenticated."""

from contextvars import ContextVar

from deviceapi.internal.runtime.text import printable
from deviceapi.internal.vocabulary import SDK_USER_AGENT, SERVER_WRITER

MAX_WRITER_LENGTH = 128

current_writer: ContextVar[str] = ContextVar("writer", default=SERVER_WRITER)
"""This is set for each client's call, so every task that the call starts inherits it."""


def writer_of(user_agent: str) -> str:
    """Strips the suffixes of the SDK and gRPC, unless nothing else is there."""
    own = user_agent.partition(" grpc-")[0].removesuffix(f" {SDK_USER_AGENT}")
    return client_named(own, MAX_WRITER_LENGTH)


def client_named(name: str, max_length: int) -> str:
    """Returns the name as it is recorded. No client gets the server's own."""
    writer = printable(name)[:max_length] or "unknown"
    return f"{writer} (a client)" if writer == SERVER_WRITER else writer
