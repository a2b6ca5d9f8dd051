"""An HTTP/2 peer that does what no gRPC library would: it opens calls, leaves them half sent, and reads nothing."""

import contextlib
import itertools
import socket
import struct

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING = 0, 1, 3, 4, 6
_END_STREAM = _ACK = 1
_END_HEADERS = _INITIAL_WINDOW_SIZE = 4
_CANCEL = 8


def _frame(type, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", type, flags, stream) + payload


def _headers(path):
    """As HPACK's literals, which need no table while each is shorter than 127 bytes."""
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "x"}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    return b"".join(
        bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode() for name, value in fields.items()
    )


class BarePeer:
    """Each method raises OSError once the server has hung up. With a `window` of 0 it can be sent no answer."""

    def __init__(self, path, window=0):
        self._socket, self._streams = socket.socket(socket.AF_UNIX), itertools.count(1, 2)
        with contextlib.ExitStack() as unless_connected:
            unless_connected.enter_context(self._socket).settimeout(5)
            self._socket.connect(str(path))
            self._socket.sendall(_PREFACE + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, window)))
            self._socket.recv(1)
            self._socket.sendall(_frame(_SETTINGS, _ACK, 0))
            unless_connected.pop_all()

    def call(self, path, request=b"", *, missing_bytes=0, cancel=False):
        stream, body = next(self._streams), struct.pack(">BI", 0, len(request) + missing_bytes) + request
        frames = _frame(_HEADERS, _END_HEADERS, stream, _headers(path))
        frames += _frame(_DATA, 0 if missing_bytes else _END_STREAM, stream, body)
        self._socket.sendall(frames + (_frame(_RESET, 0, stream, _CANCEL.to_bytes(4)) if cancel else b""))

    def ping(self):
        self._socket.sendall(_frame(_PING, 0, 0, bytes(8)))

    def close(self):
        self._socket.close()
