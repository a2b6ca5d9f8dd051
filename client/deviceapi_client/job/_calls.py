"""A minimal gRPC client on a plain socket. Jobs fork, and the gRPC library aborts a process that does."""

import contextlib
import os
import socket
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from google.protobuf.message import DecodeError
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from deviceapi.errors import ApiError, DeadlineExceeded, Forbidden, Invalid, NotFound, Unavailable, Unimplemented
from deviceapi.internal.runtime.addresses import obstacle
from deviceapi.internal.vocabulary import SDK_USER_AGENT
from deviceapi.runtime import Rpc

_PREFIX = struct.Struct(">?I")  # A message's compression flag and its length.
_ERRORS: dict[str, type[ApiError]] = {"3": Invalid, "5": NotFound, "7": Forbidden, "12": Unimplemented}
"""By gRPC's status code. Any other means that the server cannot answer now."""
_open_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_in_the_child() -> None:
    """A forked child's copies of the sockets would keep the parent's watches open for as long as the child lived."""
    for each in list(_open_sockets):
        each.close()


os.register_at_fork(after_in_child=_close_in_the_child)


class Call:
    """One gRPC call on a connection of its own. Use it as a context manager, which closes the connection."""

    def __init__(self, path: Path, silence_seconds: float) -> None:
        self._path = path
        self._silence_seconds = silence_seconds
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(silence_seconds)
        _open_sockets.add(self._socket)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def interrupt(self) -> None:
        """Ends the call from another thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def responses(self, rpc: Rpc, request: Any) -> Iterator[Any]:
        """Raises `Unavailable` if the server is away, is silent for too long, or ends the call."""
        try:
            self._socket.connect(os.fspath(self._path))
        except OSError as error:
            raise Unavailable(obstacle(self._path, error)) from None
        try:
            yield from map(rpc.response.FromString, _messages(self._chunks(rpc.path, request.SerializeToString())))
        except TimeoutError:
            raise DeadlineExceeded(f"the server at {self._path} was silent for {self._silence_seconds:g} s") from None
        except H2Error:  # h2 refuses whatever follows the GOAWAY of a server that stops.
            raise Unavailable(f"the server at {self._path} closed the connection") from None
        except (OSError, DecodeError) as error:
            raise Unavailable(f"the connection to {self._path} broke: {error}") from None

    def _chunks(self, method: str, request: bytes) -> Iterator[bytes]:
        http = H2Connection(H2Configuration(header_encoding="utf-8"))
        http.initiate_connection()
        headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": method}
        headers |= {"content-type": "application/grpc", "te": "trailers", "user-agent": SDK_USER_AGENT}
        stream = http.get_next_available_stream_id()
        http.send_headers(stream, headers.items())
        http.send_data(stream, _PREFIX.pack(False, len(request)) + request, end_stream=True)
        while True:
            self._socket.sendall(http.data_to_send())
            received = self._socket.recv(65_536)
            if not received:
                raise Unavailable(f"the server at {self._path} hung up")
            for event in http.receive_data(received):
                if isinstance(event, events.DataReceived):
                    http.acknowledge_received_data(event.flow_controlled_length, stream)
                    yield event.data
                elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    self._raise_if_ended({str(name): str(value) for name, value in event.headers})
                elif isinstance(event, events.StreamReset):
                    raise Unavailable(f"the server at {self._path} cancelled the call")

    def _raise_if_ended(self, headers: dict[str, str]) -> None:
        if status := headers.get("grpc-status"):
            error = _ERRORS.get(status, Unavailable)
            raise error(f"the server at {self._path} ended the call: {unquote(headers.get('grpc-message', status))}")


def _messages(chunks: Iterator[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= _PREFIX.size:
            _, length = _PREFIX.unpack_from(pending)
            end = _PREFIX.size + length
            if len(pending) < end:
                break
            yield bytes(pending[_PREFIX.size : end])
            del pending[:end]
