"""The log of a simulated kernel, as syslog(2) and /dev/kmsg show it."""

import itertools
import time
from collections import deque
from typing import NamedTuple

from deviceapi_server.driver.kernel_log import Batch, Record, escaped

_KEPT_MESSAGES = 10_000
_WARNING = 4
_FROM_A_PROGRAM = 8


class _Message(NamedTuple):
    number: int
    record: Record
    timed_lines: bytes
    untimed_lines: bytes


class SimulatedLog:
    """The log of one simulated boot. Like the kernel's, it overwrites its oldest messages."""

    def __init__(self, size: int = _KEPT_MESSAGES) -> None:
        self.messages: deque[_Message] = deque(maxlen=size)
        self.prints_times = True
        # Number from the time, so that a new fake server process in the same boot does not repeat sequence numbers.
        self._numbers = itertools.count(time.time_ns() // 1000)
        self._microseconds = 0

    def write(self, text: str, priority: int = _WARNING) -> None:
        self._microseconds = max(time.monotonic_ns() // 1000, self._microseconds + 1)
        number = next(self._numbers)
        record = Record(number, self._microseconds, escaped(text.encode()) if priority < _FROM_A_PROGRAM else "")
        prefix = b"<%d>" % priority
        timed_prefix = prefix + b"[%5d.%06d] " % divmod(self._microseconds, 1_000_000)
        self.messages.append(_Message(number, record, _lines(timed_prefix, text), _lines(prefix, text)))

    def write_xid(self, pci_address: str, code: int, message: str) -> None:
        """Logs an Xid's line. Like the open kernel modules, it names no MIG instance."""
        self.write(f"NVRM: Xid (PCI:{pci_address.rpartition('.')[0]}): {code}, {message or 'simulated'}")

    def read_all(self) -> bytes:
        """Answers as SYSLOG_ACTION_READ_ALL does."""
        return b"".join(each.timed_lines if self.prints_times else each.untimed_lines for each in self.messages.copy())


def _lines(prefix: bytes, text: str) -> bytes:
    """syslog(2) escapes nothing, and repeats a message's prefix on each of its lines."""
    return b"".join(b"%b%b\n" % (prefix, line) for line in text.encode().split(b"\n"))


class SimulatedKmsg:
    """The `KernelLog` that stands in for /dev/kmsg."""

    poll_seconds = 0.5
    has_another_format = False

    def __init__(self, log: SimulatedLog) -> None:
        self.gaps = 0
        self._log = log
        self._is_at_start = True
        self._next_number = 0

    def open(self) -> None:
        self._is_at_start = True
        self._next_number = 0

    async def read(self) -> Batch:
        unread = [message for message in self._log.messages if message.number >= self._next_number]
        if unread:
            self.gaps += 0 < self._next_number < unread[0].number
            self._next_number = unread[-1].number + 1
        is_whole = self._is_at_start
        self._is_at_start = False
        return Batch([message.record for message in unread], is_whole)

    def close(self) -> None:
        pass
