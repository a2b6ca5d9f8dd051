"""Who makes a write, as conditions and events name them. It is what the client says, and proves nothing."""

from contextvars import ContextVar

from deviceapi.internal.runtime.text import printable
from deviceapi.internal.vocabulary import SDK_USER_AGENT, SERVER_WRITER

MAX_WRITER_LENGTH = 128

current_writer: ContextVar[str] = ContextVar("writer", default=SERVER_WRITER)
"""Set for a client's call, and so for whatever it starts."""


def writer_of(user_agent: str) -> str:
    """Less what the SDK and gRPC add to it, unless that is all. No client goes by the server's own name."""
    own = user_agent.partition(" grpc-")[0].removesuffix(f" {SDK_USER_AGENT}")
    writer = printable(own)[:MAX_WRITER_LENGTH] or "unknown"
    return f"{writer} (a client)" if writer == SERVER_WRITER else writer
