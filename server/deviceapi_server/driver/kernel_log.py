"""The kernel's log, as /dev/kmsg gives it, and what NVIDIA's modules write there.

A process's name appears in these lines, and it may choose any 15 bytes. So each form is matched from the start of a
line, where the driver puts its own words, and an NVLink error's mark from the end, over more than 15 bytes. The kernel
escapes line breaks, and gives what a program writes to the log a facility that is not its own.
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
    number: int
    seconds_since_boot: float
    text: str
    """Empty unless the kernel itself wrote it."""


class Report(NamedTuple):
    """An error of a GPU, or of an NVSwitch."""

    slot: str
    """Its PCI address, less the function: 0000:3b:00."""
    code: int
    line: str
    is_of_a_switch: bool = False
    is_fatal: bool | None = None
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    is_numbered: bool = True
    """If not, the line only describes the Xid, and may come beside one that has its number."""


def parse_record(line: bytes) -> Record | None:
    """None for the lines that add keys and values to a record."""
    fields = _RECORD.match(line.rstrip(b"\r"))
    if not fields:
        return None
    is_the_kernels = int(fields[1]) < 8  # The facility is above the three bits of the level.
    return Record(int(fields[2]), int(fields[3]) / 1e6, fields[4].decode(errors="replace") if is_the_kernels else "")


def parse_report(text: str) -> Report | None:
    """An SXid's further lines, which dump registers, give nothing."""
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
    gi, ci = (None if found[name] is None else int(found[name]) for name in ("gi", "ci"))
    is_fatal = None if mark is None else mark[1] == "Fatal"
    return Report(slot, code, line, is_fatal=is_fatal, gpu_instance_id=gi, compute_instance_id=ci)


class KernelLog(Protocol):
    """No call blocks. Each raises OSError."""

    def open(self) -> None:
        """At the oldest line that is kept."""

    def read(self) -> bytes:
        """Empty if there is nothing new. BrokenPipeError says that lines were overwritten before they were read."""

    def close(self) -> None: ...


class KernelLogFile:
    """The device, or a file or pipe in its format."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = -1

    def open(self) -> None:
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)

    def read(self) -> bytes:
        try:
            return os.read(self._descriptor, _READ_BYTES) or self._from_the_start_if_rotated()
        except BlockingIOError:
            return b""

    def _from_the_start_if_rotated(self) -> bytes:
        """Only a file or a pipe comes to an end. The device never does."""
        opened = os.fstat(self._descriptor)
        is_cut = stat.S_ISREG(opened.st_mode) and opened.st_size < os.lseek(self._descriptor, 0, os.SEEK_CUR)
        if not is_cut and os.path.samestat(opened, self._path.stat()):
            return b""
        earlier = self._descriptor
        self.open()
        os.close(earlier)
        return b"\n"  # It ends whatever line was cut short.

    def close(self) -> None:
        os.close(self._descriptor)
