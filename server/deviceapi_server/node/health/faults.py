"""The set of hardware faults that one GPU, or the node, has now."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from deviceapi.wire.device_v1alpha1 import Fault

FaultKey = tuple[str, int, str, str]


class _Report(NamedTuple):
    fault: Fault
    number: int


@dataclass(frozen=True)
class Faults:
    """An immutable set of faults, each with the number of its latest report.

    Reports are numbered in order. A caller notes `last_report` before it probes the GPU, and afterwards ends only the
    faults up to that number. So a good probe cannot end a fault that was reported while it ran.
    """

    _reports: Mapping[FaultKey, _Report]
    last_report: int = 0

    @classmethod
    def stored(cls, faults: Iterable[Fault]) -> "Faults":
        return cls({key_of(fault): _Report(fault, 0) for fault in faults})

    def __iter__(self) -> Iterator[Fault]:
        return (report.fault for report in self._reports.values())

    def __len__(self) -> int:
        return len(self._reports)

    def reported_after(self, number: int) -> list[Fault]:
        return [report.fault for report in self._reports.values() if report.number > number]

    def has_report_after(self, number: int) -> bool:
        return bool(self.reported_after(number))

    def with_report(self, fault: Fault) -> "Faults":
        """Adds the fault. One that is reported again keeps its first time."""
        known = self._reports.get(key_of(fault))
        if known and _is_repeat(known.fault, fault):
            # An Xid is an event, so each one is a new report. Other faults are states, which every probe finds again.
            if not fault.xid:
                return self
            fault = known.fault
        number = self.last_report + 1
        return Faults({**self._reports, key_of(fault): _Report(fault, number)}, number)

    def without(self, up_to_report: int, only: Callable[[Fault], bool] = lambda _: True) -> "Faults":
        """Ends the faults that `only` accepts, unless they were reported after that number."""
        kept = {key: each for key, each in self._reports.items() if each.number > up_to_report or not only(each.fault)}
        return Faults(kept, self.last_report)

    def with_reports(self, faults: Iterable[Fault]) -> "Faults":
        return functools.reduce(Faults.with_report, faults, self)

    def with_sparing(self, xid: int, *, spares_running_pods: bool) -> "Faults":
        """Changes whether the faults of this Xid spare running pods. That is no new report."""
        reports = dict(self._reports)
        for key, (fault, number) in self._reports.items():
            if fault.xid == xid:
                revised = copy.copy(fault)
                revised.spares_running_pods = spares_running_pods
                reports[key] = _Report(revised, number)
        return Faults(reports, self.last_report)

    def without_reason(self, reason: str) -> "Faults":
        return self.without(self.last_report, lambda fault: fault.reason == reason)


def key_of(fault: Fault) -> FaultKey:
    """Returns what tells a fault from the others of its GPU or node."""
    return fault.reason, fault.xid, fault.mig_uuid, fault.pci_address


def _is_repeat(known: Fault, new: Fault) -> bool:
    """An Xid's fault keeps its first action too, since NVML may report a repeat before the kernel's log does."""
    if new.xid:
        return new.boot_id == known.boot_id
    backdated = copy.copy(new)
    backdated.time.CopyFrom(known.time)
    return backdated == known
