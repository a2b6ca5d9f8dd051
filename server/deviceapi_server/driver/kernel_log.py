"""Reads the kernel log in the format of /dev/kmsg, and parses the Xid and SXid lines of NVIDIA's modules.

These lines include a process's name, which can be any 15 bytes, and so could imitate an error. Each pattern is
therefore anchored at the start of the line, where the text is the driver's own. An NVLink error's severity is anchored
at the end, and spans more than 15 bytes. A program cannot forge a whole line either: the kernel escapes line breaks,
and logs what programs write under another facility.
"""

import os
import re
import stat
from pathlib import Path
from typing import NamedTuple, Protocol

from deviceapi.internal.runtime.text import printable

DEVICE = Path("/dev/kmsg")
FELL_OFF_THE_BUS = 79
NVLINK_XIDS = range(144, 151)

_LINE_LENGTH = 512
_READ_BYTES = 16 * 1024  # The device refuses a read that is shorter than its next record.
_RECORD = re.compile(rb"(\d{1,4}),(\d{1,19}),(\d{1,19}),[^;]*;(.*)", re.DOTALL)
_ADDRESS = r"(?:(?P<domain>[0-9a-fA-F]{4,8}):)?(?P<slot>[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
_BREAK = r"(?: |\\x0aNVRM: )"
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}(?: GPU-I:(?P<gi>\d{{1,5}}))?(?: GPU-CI:(?P<ci>\d{{1,5}}))?\): "
    r"(?P<code>\d{1,9}),",
    re.ASCII,
)
_OFF_THE_BUS = re.compile(
    rf"NVRM: (?:GPU (?:at )?|The NVIDIA GPU ){_ADDRESS}"
    rf"(?::? (?:GPU )?has |{_BREAK}\(PCI ID: \w+:\w+\) installed in this{_BREAK}system has{_BREAK})fallen off the bus"
)
_SXID = re.compile(
    rf"nvidia-nvswitch\d+: SXid \(PCI:{_ADDRESS}\): (?P<code>\d{{1,9}}), "
    r"(?:(?P<mark>Fatal|Non-fatal|Correctable)\b|(?!Severity |Data \{|.*data\[))",
    re.ASCII,
)
_NVLINK_MARK = re.compile(r" (Fatal|Nonfatal) +XC\d+ i\d+ Link +-?\d+(?: \([0-9a-fA-Fx ]*\))? *\Z")


class Record(NamedTuple):
    """One entry of the kernel log, with its sequence number."""

    number: int
    seconds_since_boot: float
    text: str
    """The message, or an empty string if a program wrote it rather than the kernel."""


class Report(NamedTuple):
    """An error that the log reports for a GPU or an NVSwitch."""

    slot: str
    """The device's PCI address without the function, such as 0000:3b:00."""
    code: int
    line: str
    is_of_a_switch: bool = False
    is_fatal: bool | None = None
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    is_numbered: bool = True
    """False if the line only describes the Xid. A numbered line may then report the same error too."""


def parse_record(line: bytes) -> Record | None:
    """Parses one line. Returns None for the continuation lines that add keys and values to a record."""
    fields = _RECORD.match(line.rstrip(b"\r"))
    if not fields:
        return None
    is_from_kernel = int(fields[1]) < 8  # The low three bits are the level, and the kernel's facility is 0.
    return Record(int(fields[2]), int(fields[3]) / 1e6, fields[4].decode(errors="replace") if is_from_kernel else "")


def parse_report(text: str) -> Report | None:
    """Returns the error that a message reports, if any. The register dumps that follow an SXid give None."""
    found = _XID.match(text) or _OFF_THE_BUS.match(text) or _SXID.match(text)
    if not found:
        return None
    slot = f"{int(found['domain'] or '0', 16):04x}:{found['slot'].lower()}"
    line = printable(text)[:_LINE_LENGTH]
    if found.re is _OFF_THE_BUS:
        return Report(slot, FELL_OFF_THE_BUS, line, is_numbered=False)
    code = int(found["code"])
    if found.re is _SXID:
        return Report(slot, code, line, is_of_a_switch=True, is_fatal=found["mark"] == "Fatal")
    mark = _NVLINK_MARK.search(text) if code in NVLINK_XIDS else None
    gi = None if found["gi"] is None else int(found["gi"])
    ci = None if found["ci"] is None else int(found["ci"])
    is_fatal = None if mark is None else mark[1] == "Fatal"
    return Report(slot, code, line, is_fatal=is_fatal, gpu_instance_id=gi, compute_instance_id=ci)


class KernelLog(Protocol):
    """A non-blocking reader of the kernel log. Every method may raise OSError."""

    def open(self) -> None:
        """Opens the log at the oldest line that it still holds."""

    def read(self) -> bytes:
        """Returns new data, or b"" if there is none. Raises BrokenPipeError if unread lines were overwritten."""

    def close(self) -> None: ...


class KernelLogFile:
    """A `KernelLog` that reads /dev/kmsg, or a file or pipe in the same format."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = -1

    def open(self) -> None:
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)

    def read(self) -> bytes:
        try:
            return os.read(self._descriptor, _READ_BYTES) or self._reopen_if_rotated()
        except BlockingIOError:
            return b""

    def _reopen_if_rotated(self) -> bytes:
        """Reopens the path if it was truncated or replaced. Only a file or pipe gets here, as the device has no end."""
        opened = os.fstat(self._descriptor)
        is_truncated = stat.S_ISREG(opened.st_mode) and opened.st_size < os.lseek(self._descriptor, 0, os.SEEK_CUR)
        if not is_truncated and os.path.samestat(opened, self._path.stat()):
            return b""
        earlier = self._descriptor
        self.open()
        os.close(earlier)
        return b"\n"  # This terminates any line that was cut short.

    def close(self) -> None:
        os.close(self._descriptor)
