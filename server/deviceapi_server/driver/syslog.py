"""Reads the kernel's log through syslog(2), which takes only CAP_SYSLOG, where a pod needs privilege for /dev/kmsg.

The one action that leaves the log as it is returns all of it, as text with no sequence numbers. So the reader compares
each copy with the last to find what is new.
"""

import asyncio
import contextlib
import ctypes
import mmap
import os
import re
import time
from collections.abc import Callable, Iterator

from deviceapi_server.driver.kernel_log import Batch, Record, escaped
from deviceapi_server.system.worker import Worker

_LIBC = ctypes.CDLL(None, use_errno=True)
_READ_ALL = 3
_SIZE_BUFFER = 10
_MAX_BYTES = 8 * 2**20  # Of a larger log the kernel returns the newest lines.

# Each read makes the kernel walk its whole buffer, however little is asked for. So a large log is read less often.
_IDLE_SHARE_OF_A_CORE = 0.0005
_MIN_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10.0
# Each of NVML's Xids brings a read forward. In a storm of them the reader rests, but less long than an Xid waits.
_REST_TO_WORK = 9
_MAX_REST_SECONDS = 0.4

_TIME = rb"\[ *(\d{1,13})\.(\d{6})\]"
_CALLER = rb"\[ *[TC]\d+\]"
_TIMED_LINE = re.compile(rb"^(<(\d{1,4})>%b(?:%b)? )(.*)\n" % (_TIME, _CALLER), re.MULTILINE)
_UNTIMED_LINE = re.compile(rb"^(<(\d{1,4})>(?:%b )?)(.*)\n" % _CALLER, re.MULTILINE)
_LINE_WITHOUT_TIME = re.compile(rb"^<\d+>(?!%b)" % _TIME, re.MULTILINE)
_WARNING = 4
# How the messages of the GPUs' and the bus's drivers begin. Each is too long for a process's name to imitate.
_DRIVERS_MESSAGE = re.compile(
    rb"NVRM: (?:Xid \(\w+:\w+:\w+|GPU (?:at PCI:|Board Serial|\w{4,}:\w\w:)|The NVIDIA GPU |(?:GPU\d+ )?\w{10})"
    rb"|nvidia-nvswitch\d+: |(?:pcieport|nvidia|pci) \w{4,}:\w\w:\w\w\.\d: "
)


def read_all() -> bytes:
    """Returns a copy of this machine's kernel log. It neither clears nor consumes anything."""
    size = min(2 * _klogctl(_SIZE_BUFFER, None, 0), _MAX_BYTES)  # The lines' prefixes are not part of that size.
    with mmap.mmap(-1, size) as buffer:  # Only the pages that the kernel fills take memory.
        return buffer[: _klogctl(_READ_ALL, ctypes.addressof(ctypes.c_char.from_buffer(buffer)), size)]


def _klogctl(action: int, address: int | None, size: int) -> int:
    result: int = _LIBC.klogctl(action, ctypes.c_void_p(address), size)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class SyslogReader:
    """A `KernelLog` on top of `read_all`, or of a stand-in for it."""

    has_another_format = False

    def __init__(self, read_all: Callable[[], bytes]) -> None:
        self.poll_seconds = _MIN_POLL_SECONDS
        self.gaps = 0
        self._read_all = read_all
        self._last_copy: bytes | None = None
        self._rests_until = 0.0
        self._stack = contextlib.ExitStack()

    def open(self) -> None:
        self._last_copy = None
        self._thread = self._stack.enter_context(Worker("kernel-log"))

    async def read(self) -> Batch:
        await asyncio.sleep(self._rests_until - time.monotonic())
        return await self._thread.call(self._read)

    def close(self) -> None:
        self._stack.close()

    def _read(self) -> Batch:
        self.poll_seconds = _RETRY_SECONDS  # This stays if the call fails.
        began = time.thread_time()
        copy = self._read_all()
        last = self._last_copy
        self._last_copy = copy
        known = _overlap(last, copy) if last else 0
        cost = time.thread_time() - began
        self.poll_seconds = max(cost / _IDLE_SHARE_OF_A_CORE, _MIN_POLL_SECONDS)
        self._rests_until = time.monotonic() + min(cost * _REST_TO_WORK, _MAX_REST_SECONDS)
        is_gap = bool(last) and not known
        self.gaps += is_gap
        return Batch(_records(copy, known), is_whole=last is None or is_gap)


def _overlap(old: bytes, new: bytes) -> int:
    """Returns the length of the longest run of lines that ends the old copy and begins the new."""
    first_line = new[: new.find(b"\n") + 1]
    start = old.find(first_line) if first_line else -1
    while start >= 0:
        begins_a_line = start == 0 or old[start - 1 : start] == b"\n"
        if begins_a_line and new.startswith(memoryview(old)[start:]):
            return len(old) - start
        start = old.find(first_line, start + 1)
    return 0


def _records(copy: bytes, start: int) -> Iterator[Record]:
    """Puts the lines of each message together again.

    The kernel repeats a message's prefix after each line break in it, and a program can get a break into a message, as
    with the name of a file that crashes. So a line with the prefix of the last is no message of its own, unless it is a
    driver's and follows one. Without times, most prefixes are alike. Then that holds only for the levels below a
    warning, at which the kernel tells of programs.
    """
    has_times = start < len(copy) and not _LINE_WITHOUT_TIME.search(copy)
    first: re.Match[bytes] | None = None
    lines: list[bytes] = []
    for line in (_TIMED_LINE if has_times else _UNTIMED_LINE).finditer(copy, start):
        text = line.groups()[-1]
        if first and line[1] == first[1]:
            may_be_new = _DRIVERS_MESSAGE.match(lines[0]) or not (has_times or int(line[2]) > _WARNING)
            if not (may_be_new and _DRIVERS_MESSAGE.match(text)):
                lines.append(text)
                continue
        if first:
            yield _record(first, lines)
        first = line
        lines = [text]
    if first:
        yield _record(first, lines)


def _record(first: re.Match[bytes], lines: list[bytes]) -> Record:
    microseconds = int(first[3] + first[4]) if first.re is _TIMED_LINE else None
    is_from_kernel = int(first[2]) < 8  # The low three bits are the level, and the kernel's facility is 0.
    return Record(None, microseconds, escaped(b"\n".join(lines)) if is_from_kernel else "")
