"""Reads the kernel's log from /dev/kmsg, or from a file or pipe in its format."""

import math
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from deviceapi_server.driver.kernel_log import Batch, Record

DEVICE = Path("/dev/kmsg")

_DEVICE_NUMBER = os.makedev(1, 11)
_READ_BYTES = 16 * 1024  # The device refuses a read that is shorter than its next record.
_BATCH_BYTES = 4 * 2**20  # A flood of lines must not keep the first of them from counting.
_RECORD = re.compile(rb"(\d{1,4}),(\d{1,19}),(\d{1,19}),[^;]*;(.*)", re.DOTALL)


def parse_record(line: bytes) -> Record | None:
    """Parses one line. Returns None for the continuation lines that add keys and values to a record."""
    fields = _RECORD.match(line.rstrip(b"\r"))
    if not fields:
        return None
    is_from_kernel = int(fields[1]) < 8  # The low three bits are the level, and the kernel's facility is 0.
    return Record(int(fields[2]), int(fields[3]), fields[4].decode(errors="replace") if is_from_kernel else "")


def device_opens() -> bool:
    """Whether this process may read the kernel's own device. Some containers have the console in its place."""
    try:
        if DEVICE.stat().st_rdev != _DEVICE_NUMBER:
            return False
        os.close(os.open(DEVICE, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


class KmsgReader:
    """A `KernelLog` that is polled, so that a file serves as well as the device."""

    def __init__(self, path: Path) -> None:
        self.poll_seconds = 0.5
        self.gaps = 0
        self.has_another_format = False
        self._path = path
        self._descriptor = -1
        self._is_at_start = True
        self._unfinished_line = b""

    def open(self) -> None:
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        self._is_at_start = True
        self._unfinished_line = b""

    async def read(self) -> Batch:
        is_whole = self._is_at_start
        self._is_at_start = False
        return Batch(self._records(math.inf if is_whole else _BATCH_BYTES), is_whole)

    def close(self) -> None:
        os.close(self._descriptor)

    def _records(self, bytes_left: float) -> Iterator[Record]:
        while bytes_left > 0 and (chunk := self._next_chunk()):
            bytes_left -= len(chunk)
            *lines, rest = (self._unfinished_line + chunk).split(b"\n")
            self._unfinished_line = rest[:_READ_BYTES]
            for line in lines or [b""]:
                record = parse_record(line)
                if line and not line.startswith(b" "):  # A record's keys and values follow it, indented.
                    self.has_another_format = record is None
                yield record or Record(None, None, "")  # The caller gets its chance to pause in any input.

    def _next_chunk(self) -> bytes:
        while True:
            try:
                return os.read(self._descriptor, _READ_BYTES) or self._reopen_if_rotated()
            except BlockingIOError:
                return b""
            except BrokenPipeError:
                self.gaps += 1

    def _reopen_if_rotated(self) -> bytes:
        """Reopens the path if it was truncated or replaced. Only a file or pipe gets here, as the device has no end."""
        opened = os.fstat(self._descriptor)
        is_truncated = stat.S_ISREG(opened.st_mode) and opened.st_size < os.lseek(self._descriptor, 0, os.SEEK_CUR)
        if not is_truncated and os.path.samestat(opened, self._path.stat()):
            return b""
        earlier = self._descriptor
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        os.close(earlier)
        return b"\n"  # This terminates any line that was cut short.
