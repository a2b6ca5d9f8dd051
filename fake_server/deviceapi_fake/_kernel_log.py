"""The log of a simulated kernel, in the format of /dev/kmsg."""

import itertools
import time
from collections import deque

_KEPT_LINES = 10_000


class SimulatedLog:
    """The `KernelLog` of one simulated boot. It has one reader at a time, and overwrites its oldest lines."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque(maxlen=_KEPT_LINES)
        self._unread: deque[bytes] = deque(maxlen=_KEPT_LINES)
        # Number from the time, so that a new fake server process in the same boot does not repeat sequence numbers.
        self._numbers = itertools.count(time.time_ns() // 1000)

    def write(self, text: str) -> None:
        escaped = "".join(chr(byte) if 32 <= byte < 127 and byte != 92 else f"\\x{byte:02x}" for byte in text.encode())
        line = f"4,{next(self._numbers)},{time.monotonic_ns() // 1000},-;{escaped}\n".encode()
        self._lines.append(line)
        self._unread.append(line)

    def write_xid(self, pci_address: str, code: int, message: str) -> None:
        """Logs an Xid's line. Like the open kernel modules, it names no MIG instance."""
        self.write(f"NVRM: Xid (PCI:{pci_address.rpartition('.')[0]}): {code}, {message or 'simulated'}")

    def open(self) -> None:
        self._unread = self._lines.copy()

    def read(self) -> bytes:
        return self._unread.popleft() if self._unread else b""

    def close(self) -> None:
        pass
