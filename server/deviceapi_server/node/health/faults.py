"""The hardware faults that stand against one GPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from deviceapi.wire.device_v1alpha1 import Fault

_Key = tuple[str, int, str]


class _Report(NamedTuple):
    fault: Fault
    number: int


@dataclass(frozen=True)
class Faults:
    """Reports are numbered. Whoever ends faults names the last report before its probe, and so spares newer ones."""

    _reports: Mapping[_Key, _Report]
    last_report: int = 0

    @classmethod
    def stored(cls, faults: Iterable[Fault]) -> "Faults":
        return cls({_key(fault): _Report(fault, 0) for fault in faults})

    def __iter__(self) -> Iterator[Fault]:
        return (report.fault for report in self._reports.values())

    def __len__(self) -> int:
        return len(self._reports)

    def has_report_after(self, number: int) -> bool:
        return any(report.number > number for report in self._reports.values())

    def with_report(self, fault: Fault) -> "Faults":
        """A repeat keeps the first time."""
        known = self._reports.get(_key(fault))
        if known and (known.fault.boot_id, known.fault.message) == (fault.boot_id, fault.message):
            # An Xid is an event, so each one is news. The rest are states, which every probe reports again.
            if not fault.xid:
                return self
            fault = known.fault
        number = self.last_report + 1
        return Faults({**self._reports, _key(fault): _Report(fault, number)}, number)

    def without(self, up_to_report: int, only: Callable[[Fault], bool] = lambda _: True) -> "Faults":
        kept = {key: each for key, each in self._reports.items() if each.number > up_to_report or not only(each.fault)}
        return Faults(kept, self.last_report)

    def without_reason(self, reason: str) -> "Faults":
        return self.without(self.last_report, lambda fault: fault.reason == reason)


def _key(fault: Fault) -> _Key:
    return fault.reason, fault.xid, fault.mig_uuid
