"""The interface to the kernel's log, and the parser of its lines about GPUs, NVSwitches, PCIe links and NICs.

These lines include a process's name, which can be any 15 bytes, and so could imitate an error. Each pattern is
therefore anchored at the start of the record, where the text is the kernel's own, and spans more than 15 bytes. An
NVLink error's severity is anchored at the end. A program cannot forge a whole record either: the readers keep a line
break within its record, and the kernel logs what programs write under another facility.
"""

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from deviceapi.internal.runtime.text import printable

FELL_OFF_THE_BUS = 79
NVLINK_XIDS = range(144, 151)
LINE_BREAK = "\\x0a"
"""How a line break appears in a record's text."""

_LINE_LENGTH = 512
_UNPRINTABLE = re.compile(rb"[^\x20-\x5b\x5d-\x7e]")
_ADDRESS = r"(?:(?P<domain>[0-9a-fA-F]{4,8}):)?(?P<slot>[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.(?P<function>[0-7]))?"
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
_DRIVER_LOAD = "NVRM: loading NVIDIA "
_INIT_FAILURE = re.compile(rf"NVRM: GPU {_ADDRESS}: RmInitAdapter failed!")
_SXID = re.compile(
    rf"nvidia-nvswitch\d+: SXid \(PCI:{_ADDRESS}\): (?P<code>\d{{1,9}}), "
    r"(?:(?P<mark>Fatal|Non-fatal|Correctable)\b(?P<link>, Link \d)?|(?!Severity |Data \{|.*data\[))",
    re.ASCII,
)
# The kernel's words for the severities have changed over its versions. A port's containment takes its link down.
_PCIE = re.compile(
    rf"[\w-]+ {_ADDRESS}: (?:AER: )?(?:PCIe Bus Error: severity="
    r"(?:(?P<corrected>Correct(?:ed|able)),|Uncorrect(?:ed|able) \(Fatal\))|DPC: containment event)",
    re.ASCII,
)
# Some kernels misspell the recovery. The driver logs the firmware's version whenever it has started it afresh.
_NIC = re.compile(
    rf"mlx5_core {_ADDRESS}: (?:\w+:\d+:\(pid \d+\): )?(?:"
    r"(?P<hot>High temperature on sensors|Health issue observed, High temperature"
    r"|Port module event\[error\]: module \d+, Cable error, High Temperature)"
    r"|(?P<dead>device's health compromised|Fatal error \d+ detected|health recovery (?:failed|flow aborted)"
    r"|Health issue observed, .*severity\([0-3]\)|\w+\(0x[0-9a-f]+\) timeout\. Will cause a leak)"
    r"|health recovery succeeded|health revovery succeded|firmware version: )",
    re.ASCII,
)
_NVLINK_MARK = re.compile(r" (Fatal|Nonfatal) +XC\d+ i\d+ Link +-?\d+(?: \([0-9a-fA-Fx ]*\))?(?: |\\x0[ad])*\Z")


class Record(NamedTuple):
    """One message in the kernel's log."""

    number: int | None
    """Its sequence number, which syslog(2) does not tell."""
    microseconds: int | None
    """Its time since boot, which syslog(2) tells only if the kernel prints times."""
    text: str
    """The message, escaped as in /dev/kmsg, or an empty string if a program wrote it rather than the kernel."""


class Kind(enum.Enum):
    XID = enum.auto()
    SXID = enum.auto()
    PCIE = enum.auto()
    """An error of a PCIe link that was either fatal or corrected. The link goes on working after any other."""
    INIT_FAILURE = enum.auto()
    """The driver could not start the GPU."""
    DRIVER_LOAD = enum.auto()
    """The module has been loaded. This is no error, and names no device."""
    NIC_DEAD = enum.auto()
    """A network card's firmware has stopped answering, though its port may still show as up."""
    NIC_HOT = enum.auto()
    NIC_RECOVERED = enum.auto()


NIC_KINDS = (Kind.NIC_DEAD, Kind.NIC_HOT, Kind.NIC_RECOVERED)


class Report(NamedTuple):
    """An error that the log reports for a GPU, an NVSwitch, a PCIe port or a network card."""

    slot: str
    """The device's PCI address without the function, such as 0000:3b:00."""
    code: int
    line: str
    kind: Kind = Kind.XID
    function: str = "0"
    is_fatal: bool | None = None
    names_a_link: bool = False
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    is_numbered: bool = True
    """False if the line only describes the Xid. A numbered line may then report the same error too."""

    @property
    def address(self) -> str:
        return f"{self.slot}.{self.function}"


class Batch(NamedTuple):
    """The records that one read of the log has found. Iterating over them may raise OSError too."""

    records: Iterable[Record]
    is_whole: bool
    """Whether they begin with the oldest that the log holds, and so may have been read before."""


class KernelLog(Protocol):
    """A reader of the kernel's log, which never blocks the event loop. `open` and `read` may raise OSError."""

    poll_seconds: float
    """How long an idle server should wait until the next read."""
    gaps: int
    """How often lines have left the log before they could be read."""
    has_another_format: bool

    def open(self) -> None: ...

    async def read(self) -> Batch:
        """Returns all that the log holds at first, and then what is new."""

    def close(self) -> None: ...


def escaped(message: bytes) -> str:
    """Returns a message as /dev/kmsg shows it."""
    return _UNPRINTABLE.sub(lambda byte: b"\\x%02x" % byte[0][0], message).decode()


def parse_report(text: str) -> Report | None:
    """Returns the error that a message reports, if any. The register dumps that follow an SXid give None."""
    if text.startswith(_DRIVER_LOAD):
        return Report("", 0, printable(text)[:_LINE_LENGTH], Kind.DRIVER_LOAD)
    patterns = (_XID, _OFF_THE_BUS, _INIT_FAILURE, _SXID, _PCIE, _NIC)
    found = next(filter(None, (pattern.match(text) for pattern in patterns)), None)
    if not found:
        return None
    slot = f"{int(found['domain'] or '0', 16):04x}:{found['slot'].lower()}"
    line = printable(text)[:_LINE_LENGTH]
    if found.re is _OFF_THE_BUS:
        return Report(slot, FELL_OFF_THE_BUS, line, is_numbered=False)
    if found.re is _INIT_FAILURE:
        return Report(slot, 0, line, Kind.INIT_FAILURE)
    if found.re is _PCIE:
        return Report(slot, 0, line, Kind.PCIE, found["function"] or "0", is_fatal=not found["corrected"])
    if found.re is _NIC:
        kind = Kind.NIC_HOT if found["hot"] else Kind.NIC_DEAD if found["dead"] else Kind.NIC_RECOVERED
        return Report(slot, 0, line, kind, found["function"] or "0")
    code = int(found["code"])
    if found.re is _SXID:
        return Report(slot, code, line, Kind.SXID, is_fatal=found["mark"] == "Fatal", names_a_link=bool(found["link"]))
    mark = _NVLINK_MARK.search(text) if code in NVLINK_XIDS else None
    gi = None if found["gi"] is None else int(found["gi"])
    ci = None if found["ci"] is None else int(found["ci"])
    is_fatal = None if mark is None else mark[1] == "Fatal"
    return Report(slot, code, line, is_fatal=is_fatal, gpu_instance_id=gi, compute_instance_id=ci)
