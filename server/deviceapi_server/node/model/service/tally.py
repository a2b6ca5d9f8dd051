"""What the server counts of a GPU between two writes. It is the part of the service record that no client changes."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple, Self

from deviceapi.internal.runtime.text import cut_to_bytes
from deviceapi.wire.device_v1alpha1 import Allocation, ServiceRecord
from deviceapi_server.node.model.service.outages import NAME_BYTES, add_gap

REPEAT_THRESHOLD = 3
"""So many faults, or unrelated jobs, make a repeat offender."""
_KEPT_JOBS = 4
# Kubernetes' random suffixes have no vowels. Operators of training jobs add a role and a number.
_SUFFIXES = re.compile(r"(-([bcdfghjklmnpqrstvwxz2456789]{5,10}|[0-9]+|master|worker|chief|launcher|head|node))+$")


class Tally(NamedTuple):
    """Times are Unix seconds."""

    faults: int = 0
    fault_times: tuple[int, ...] = ()
    job_reports: int = 0
    troubles: tuple[tuple[str, int], ...] = ()
    """Each job with its last time, oldest first."""
    earlier_record: ServiceRecord | None = None
    """What to start from, if the stored Gpu has no record."""
    gap: tuple[str, int, int] | None = None
    """Why, from when and until when nothing watched the GPU, before this process did."""

    @classmethod
    def of(cls, record: ServiceRecord) -> Self:
        troubles = tuple((each.job, each.time.seconds) for each in record.troubles)
        return cls(record.faults, tuple(each.seconds for each in record.fault_times), record.job_reports, troubles)

    def with_fault(self, time: int) -> "Tally":
        return self._replace(faults=self.faults + 1, fault_times=(*self.fault_times, time)[-REPEAT_THRESHOLD:])

    def with_trouble(self, holders: Iterable[Allocation], now: datetime) -> "Tally":
        """Where several jobs share the GPU, nothing tells whose the trouble is."""
        jobs = {f"{held.namespace}/{_SUFFIXES.sub('', held.pod) or held.pod}" for held in holders if held.pod}
        if len(jobs) != 1:
            return self
        job = cut_to_bytes(jobs.pop(), NAME_BYTES)
        others = (each for each in self.troubles if each[0] != job)
        return self._replace(troubles=(*others, (job, int(now.timestamp())))[-_KEPT_JOBS:])

    def write_into(self, record: ServiceRecord) -> None:
        if self.earlier_record is not None and not record.HasField("since"):
            record.CopyFrom(self.earlier_record)
        record.faults = self.faults
        record.job_reports = self.job_reports
        record.ClearField("fault_times")
        record.ClearField("troubles")
        for time in self.fault_times:
            record.fault_times.add(seconds=time)
        for job, time in self.troubles:
            record.troubles.add(job=job, time={"seconds": time})
        if self.gap:
            add_gap(record, *self.gap)
