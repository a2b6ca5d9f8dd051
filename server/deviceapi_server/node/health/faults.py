"""The set of hardware faults that one GPU, or the node, has now."""

import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from deviceapi.wire.device_v1alpha1 import Fault

FaultKey = tuple[str, int, str, str, bool]


class _Report(NamedTuple):
    fault: Fault
    number: int
    time: float
    """On the machine's monotonic clock, which clients and the kernel's log share. It is 0 if it was not stored."""
    was_watched: bool
    """Whether the driver has been open at or since that time. Any reset or reload that is noticed later came later."""


@dataclass(frozen=True)
class Faults:
    """An immutable set of faults, each with the number of its latest report.

    Reports are numbered in order. A caller notes `last_report` before it probes the GPU, and afterwards ends only the
    faults up to that number. So a good probe cannot end a fault that was reported while it ran.
    """

    _reports: Mapping[FaultKey, _Report]
    last_report: int = 0
    is_watched: bool = False
    """Whether the server has the driver open, so that the module cannot be reloaded."""

    @classmethod
    def stored(cls, faults: Iterable[Fault], unwatched_times: Sequence[float] = ()) -> "Faults":
        timed = zip(faults, itertools.chain(unwatched_times, itertools.repeat(0.0)), strict=False)
        return cls({key_of(fault): _Report(fault, 0, time, was_watched=not time) for fault, time in timed})

    @property
    def unwatched_times(self) -> list[float]:
        """What `stored` needs beside the faults."""
        times = [0.0 if report.was_watched else report.time for report in self._reports.values()]
        return times if any(times) else []

    def was_watched(self, fault: Fault) -> bool:
        return self._reports[key_of(fault)].was_watched

    def time_of(self, fault: Fault) -> float:
        """Returns when the fault was last reported, on the monotonic clock, or 0 if that was not stored."""
        return self._reports[key_of(fault)].time

    def number_of(self, fault: Fault) -> int:
        return self._reports[key_of(fault)].number

    def watched(self) -> "Faults":
        """Notes that a probe has seen the GPU as it is after all of these reports."""
        reports = {key: report._replace(was_watched=True) for key, report in self._reports.items()}
        return replace(self, _reports=reports, is_watched=True)

    def __iter__(self) -> Iterator[Fault]:
        return (report.fault for report in self._reports.values())

    def __len__(self) -> int:
        return len(self._reports)

    def reported_after(self, number: int) -> list[Fault]:
        return [report.fault for report in self._reports.values() if report.number > number]

    def has_report_after(self, number: int) -> bool:
        return bool(self.reported_after(number))

    def with_report(self, fault: Fault, logged_at: float = 0.0, *, is_event: bool = False) -> "Faults":
        """Adds the fault. One that is reported again keeps its first time.

        `logged_at` is the monotonic time of a report that is heard late.
        """
        known = self._reports.get(key_of(fault))
        if known and _is_repeat(known.fault, fault):
            # Each event, such as an Xid, is a new report. Other faults are states, which every probe finds again.
            if not (fault.xid or is_event):
                return self
            fault = known.fault
        number = self.last_report + 1
        report = _Report(fault, number, logged_at or time.monotonic(), self.is_watched and not logged_at)
        if known and known.time > report.time:  # The line of an earlier repeat has been read late.
            report = known._replace(fault=fault, number=number)
        return replace(self, _reports={**self._reports, key_of(fault): report}, last_report=number)

    def without(self, up_to_report: int, only: Callable[[Fault], bool] = lambda _: True) -> "Faults":
        """Ends the faults that `only` accepts, unless they were reported after that number."""
        kept = {key: each for key, each in self._reports.items() if each.number > up_to_report or not only(each.fault)}
        return replace(self, _reports=kept)

    def with_reports(self, faults: Iterable[Fault]) -> "Faults":
        return functools.reduce(Faults.with_report, faults, self)

    def with_sparing(self, only: Callable[[Fault], bool], *, spares_running_pods: bool) -> "Faults":
        """Changes whether the faults that `only` accepts spare running pods. That is no new report."""
        reports = dict(self._reports)
        for key, report in self._reports.items():
            if only(report.fault):
                revised = copy.copy(report.fault)
                revised.spares_running_pods = spares_running_pods
                reports[key] = report._replace(fault=revised)
        return replace(self, _reports=reports)

    def without_reason(self, reason: str) -> "Faults":
        return self.without(self.last_report, lambda fault: fault.reason == reason)


def key_of(fault: Fault) -> FaultKey:
    """Returns what tells a fault from the others of its GPU or node."""
    return fault.reason, fault.xid, fault.mig_uuid, fault.pci_address, fault.of_the_node


def _is_repeat(known: Fault, new: Fault) -> bool:
    """An Xid's fault keeps its first action too, since NVML may report a repeat before the kernel's log does."""
    if new.xid:
        return new.boot_id == known.boot_id
    backdated = copy.copy(new)
    backdated.time.CopyFrom(known.time)
    return backdated == known
