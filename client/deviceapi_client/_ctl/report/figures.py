"""Works out the report's figures. Hours that no record covers count neither as lost nor as healthy."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

import msgspec

from deviceapi.internal.records import WAS_REMOVED, WITH_NO_PERSON, OutageKind
from deviceapi.internal.vocabulary import DEGRADED, READY, REPEATED_FAULTS, SUSPECTED_BY_JOBS
from deviceapi_client._ctl.report.records import Fleet, Outage, Subject

WORST = 10
_JOBS_FAULT_GPUS = 3
_HOUR = timedelta(hours=1)
# By the reason of its check's fault: the vital, and the words for NVIDIA's criterion.
_RETURN_CRITERIA = {
    "RemapFailed": ("remap_failed", "a row remap has failed"),
    "SramThreshold": ("sram_threshold_exceeded", "SRAM errors are over the threshold"),
    "UnrepairableMemory": ("unrepairable_memory", "some memory is unrepairable"),
}


class _Figures(msgspec.Struct, rename="camel", kw_only=True):
    """They are written as JSON as they are."""


class GpuRow(_Figures):
    node: str
    index: int
    uuid: str
    serial: str
    product: str
    driver: str
    state: str
    """in service, out, planned, unknown or removed."""
    faults: int
    lost_hours: float
    planned_hours: float
    covered_hours: float
    uncovered_hours: float
    causes: str
    pods_hit: int
    grounds_for_return: str
    is_repeat_offender: bool


class Group(_Figures):
    name: str
    gpus: int
    faults: int
    lost_hours: float
    availability: float | None = None


class Gap(_Figures):
    node: str
    uncovered_hours: float
    why: str


class FaultyJob(_Figures):
    job: str
    gpus: int


class Report(_Figures):
    start: datetime
    end: datetime
    nodes: int
    availability: float | None
    """Of the hours that are covered and not planned."""
    lost_hours: float
    planned_hours: float
    covered_hours: float
    uncovered_hours: float
    faults: int
    pods_hit: int
    median_hours_to_repair: float | None
    mean_hours_to_repair: float | None
    mended_with_no_person: float | None
    is_estimated: bool
    """Whether the period begins within outages that were merged, whose share is then taken by their span."""
    by_cause: list[Group]
    by_product: list[Group]
    by_driver: list[Group]
    worst_nodes: list[Group]
    worst_gpus: list[GpuRow]
    to_return: list[GpuRow]
    repeat_offenders: list[GpuRow]
    faulty_jobs: list[FaultyJob]
    silent_nodes: list[str]
    gaps: list[Gap]
    faults_by_day: dict[date, int]
    gpus: list[GpuRow]


class _Loss(NamedTuple):
    """The part of one outage that lies within what is covered."""

    gpu: Subject
    outage: Outage
    hours: float
    faults: int

    @property
    def is_lost(self) -> bool:
        return self.outage.kind not in (OutageKind.PLANNED, OutageKind.UNKNOWN)

    @property
    def cause(self) -> str:
        return f"Xid {self.outage.xid}" if self.outage.cause == "XidError" else self.outage.cause


def report_on(fleet: Fleet, period: timedelta) -> Report:
    start = fleet.now - period
    subjects = [gpu for gpu in fleet.gpus if gpu.removed is None or gpu.removed > start]
    subjects.sort(key=lambda gpu: (_natural_order(gpu.node), gpu.status.hardware.index, gpu.removed or fleet.now))
    each_gpus = _losses_of_each(subjects, start, fleet)
    rows = [_row(gpu, losses, start, fleet) for gpu, losses in zip(subjects, each_gpus, strict=True)]
    lost = [loss for losses in each_gpus for loss in losses if loss.is_lost]
    ended = [loss for loss in lost if loss.faults and loss.outage.end]
    repairs = [_length(loss.outage) / (loss.outage.times or 1) for loss in ended for _ in range(loss.faults)]
    alone = sum(loss.faults for loss in ended if loss.outage.ended_by in WITH_NO_PERSON)
    with_own_losses = {(loss.gpu.node, loss.gpu.uuid) for loss in lost if not loss.outage.of_the_node}
    worst = sorted((row for row in rows if (row.node, row.uuid) in with_own_losses), key=_badness)
    return Report(
        start=start,
        end=fleet.now,
        nodes=len(fleet.nodes),
        availability=_availability(rows),
        lost_hours=sum(row.lost_hours for row in rows),
        planned_hours=sum(row.planned_hours for row in rows),
        covered_hours=sum(row.covered_hours for row in rows),
        uncovered_hours=sum(row.uncovered_hours for row in rows),
        faults=sum(row.faults for row in rows),
        pods_hit=sum(row.pods_hit for row in rows),
        median_hours_to_repair=statistics.median(repairs) if repairs else None,
        mean_hours_to_repair=statistics.fmean(repairs) if repairs else None,
        mended_with_no_person=alone / len(repairs) if repairs else None,
        is_estimated=any(
            loss.outage.times and loss.outage.start < _covered(loss.gpu, start, fleet)[0]
            for losses in each_gpus
            for loss in losses
        ),
        by_cause=_groups_of_losses(lost, lambda loss: loss.cause),
        by_product=_groups_of_gpus(rows, lambda row: row.product),
        by_driver=_by_driver(subjects, each_gpus, start, fleet),
        worst_nodes=[each for each in _groups_of_gpus(rows, lambda row: row.node) if each.faults or each.lost_hours][
            :WORST
        ],
        worst_gpus=worst[:WORST],
        to_return=[row for row in rows if row.grounds_for_return],
        repeat_offenders=[row for row in rows if row.is_repeat_offender],
        faulty_jobs=_faulty_jobs(subjects, start),
        silent_nodes=sorted(fleet.silent, key=_natural_order),
        gaps=_gaps(subjects, rows, start, fleet),
        faults_by_day=_faults_by_day(lost, start, fleet.now),
        gpus=rows,
    )


def _natural_order(node: str) -> tuple[str, str]:
    """Sorts node-2 before node-10. The name itself keeps the GPUs of node-1 and node-01 apart."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), node), node


def _covered(gpu: Subject, start: datetime, fleet: Fleet) -> tuple[datetime, datetime]:
    begin = max(start, gpu.status.record.since or fleet.now)
    end = gpu.removed or fleet.silent.get(gpu.node, fleet.now) or begin
    return begin, max(begin, min(end, fleet.now))


def _losses_of_each(gpus: Sequence[Subject], start: datetime, fleet: Fleet) -> list[list[_Loss]]:
    """A fault of the node costs each GPU its hours, but is one fault."""
    counted = set()

    def counted_once(loss: _Loss) -> _Loss:
        identity = loss.gpu.node, loss.outage.start, loss.outage.cause
        is_repeat = loss.outage.of_the_node and identity in counted
        counted.add(identity)
        return loss._replace(faults=0) if is_repeat else loss

    return [list(map(counted_once, _losses_of(gpu, *_covered(gpu, start, fleet)))) for gpu in gpus]


def _losses_of(gpu: Subject, begin: datetime, end: datetime) -> Iterator[_Loss]:
    for outage in gpu.status.record.outages:
        last = outage.end or max(end, outage.start)
        if last < begin:
            continue
        hours = max((min(last, end) - max(outage.start, begin)) / _HOUR, 0.0)
        count = int(outage.start >= begin)
        if outage.times:
            share = hours / ((last - outage.start) / _HOUR) if last > outage.start else 1.0
            hours, count = share * outage.seconds / 3600, round(share * outage.times)
        yield _Loss(gpu, outage, hours, count if outage.kind == OutageKind.FAULT else 0)


def _length(outage: Outage) -> float:
    return outage.seconds / 3600 if outage.times else ((outage.end or outage.start) - outage.start) / _HOUR


def _row(gpu: Subject, losses: Sequence[_Loss], start: datetime, fleet: Fleet) -> GpuRow:
    status = gpu.status
    begin, end = _covered(gpu, start, fleet)
    covered = (end - begin) / _HOUR - sum(loss.hours for loss in losses if loss.outage.kind == OutageKind.UNKNOWN)
    reasons = {fault.reason for fault in status.faults}
    reasons |= {each.reason for each in status.conditions if each.type == DEGRADED}
    grounds = (
        words
        for reason, (vital, words) in _RETURN_CRITERIA.items()
        if reason in reasons or getattr(status.vitals, vital)
    )
    return GpuRow(
        node=gpu.node,
        index=status.hardware.index,
        uuid=gpu.uuid,
        serial=status.hardware.serial,
        product=status.hardware.product_name,
        driver=status.hardware.driver_version,
        state=_state_of(gpu, fleet),
        faults=sum(loss.faults for loss in losses),
        lost_hours=sum(loss.hours for loss in losses if loss.is_lost),
        planned_hours=sum(loss.hours for loss in losses if loss.outage.kind == OutageKind.PLANNED),
        covered_hours=covered,
        uncovered_hours=((gpu.removed or fleet.now) - max(start, gpu.fitted or start)) / _HOUR - covered,
        causes=", ".join(dict.fromkeys(loss.cause for loss in losses if loss.is_lost)),
        pods_hit=sum(loss.outage.pod_count for loss in losses if loss.is_lost and loss.outage.start >= begin),
        grounds_for_return="; ".join(grounds),
        is_repeat_offender=not (gpu.removed or reasons.isdisjoint((REPEATED_FAULTS, SUSPECTED_BY_JOBS))),
    )


def _state_of(gpu: Subject, fleet: Fleet) -> str:
    if gpu.removed:
        return "removed"
    ready = next((each.status for each in gpu.status.conditions if each.type == READY), "Unknown")
    if gpu.node in fleet.silent or ready == "Unknown":
        return "unknown"
    kinds = [outage.kind for outage in gpu.status.record.outages if outage.end is None]
    return "planned" if OutageKind.PLANNED in kinds else "out" if kinds or ready == "False" else "in service"


def _badness(each: GpuRow | Group) -> tuple[float, float]:
    return -each.faults, -each.lost_hours


def _availability(rows: Sequence[GpuRow]) -> float | None:
    wanted = sum(row.covered_hours - row.planned_hours for row in rows)
    return 1 - sum(row.lost_hours for row in rows) / wanted if wanted > 0 else None


def _groups_of_gpus(rows: Iterable[GpuRow], name_of: Callable[[GpuRow], str]) -> list[Group]:
    members = defaultdict[str, list[GpuRow]](list)
    for row in rows:
        members[name_of(row)].append(row)
    groups = (
        Group(
            name=name,
            gpus=len(its),
            faults=sum(row.faults for row in its),
            lost_hours=sum(row.lost_hours for row in its),
            availability=_availability(its),
        )
        for name, its in members.items()
    )
    return sorted(groups, key=_badness)


def _groups_of_losses(losses: Iterable[_Loss], name_of: Callable[[_Loss], str]) -> list[Group]:
    members = defaultdict[str, list[_Loss]](list)
    for loss in losses:
        members[name_of(loss)].append(loss)
    groups = (
        Group(
            name=name,
            gpus=len({loss.gpu.uuid for loss in its}),
            faults=sum(loss.faults for loss in its),
            lost_hours=sum(loss.hours for loss in its),
        )
        for name, its in members.items()
    )
    return sorted(groups, key=lambda group: -group.lost_hours)


def _by_driver(
    gpus: Sequence[Subject], each_gpus: Sequence[Sequence[_Loss]], start: datetime, fleet: Fleet
) -> list[Group]:
    """A record knows only its last change of driver, so the hours before that all go to the driver before it."""
    wanted = defaultdict[str, float](float)
    members = defaultdict[str, set[str]](set)
    lost = []
    for gpu, losses in zip(gpus, each_gpus, strict=True):
        record, driver = gpu.status.record, gpu.status.hardware.driver_version
        begin, end = _covered(gpu, start, fleet)
        change = min(max(record.driver_change_time or begin, begin), end)
        for name, span in ((record.earlier_driver, change - begin), (driver, end - change)):
            if span or name == driver:
                wanted[name] += span / _HOUR
                members[name].add(gpu.uuid)
        for loss in losses:
            if loss.is_lost:
                lost.append(loss)
            else:
                wanted[loss.outage.driver or driver] -= loss.hours
    groups = {name: Group(name=name, gpus=0, faults=0, lost_hours=0) for name in members}
    for group in _groups_of_losses(lost, lambda loss: loss.outage.driver or loss.gpu.status.hardware.driver_version):
        groups[group.name] = group
    for name, group in groups.items():
        group.gpus = max(group.gpus, len(members[name]))
        group.availability = max(1 - group.lost_hours / wanted[name], 0) if wanted[name] > 0 else None
    return sorted(groups.values(), key=_badness)


def _faulty_jobs(gpus: Iterable[Subject], start: datetime) -> list[FaultyJob]:
    counts = Counter(each.job for gpu in gpus for each in gpu.status.record.troubles if each.time >= start)
    return [FaultyJob(job=job, gpus=count) for job, count in counts.most_common() if count >= _JOBS_FAULT_GPUS]


def _gaps(gpus: Sequence[Subject], rows: Sequence[GpuRow], start: datetime, fleet: Fleet) -> list[Gap]:
    hours = dict.fromkeys(sorted(fleet.silent, key=_natural_order), 0.0)
    causes = defaultdict[str, dict[str, None]](dict)
    for node, since in fleet.silent.items():
        causes[node][f"silent since {since:%Y-%m-%d %H:%M} UTC" if since else "silent"] = None
    for gpu, row in zip(gpus, rows, strict=True):
        record = gpu.status.record
        if row.uncovered_hours * 3600 >= 1:
            hours[gpu.node] = hours.get(gpu.node, 0.0) + row.uncovered_hours
            if record.since is None or record.since > start:
                causes[gpu.node][
                    f"its records begin on {record.since:%Y-%m-%d}" if record.since else "it has no record"
                ] = None
            for each in record.outages:
                if each.kind == OutageKind.UNKNOWN and (each.end or start) > start:
                    causes[gpu.node]["a GPU was taken out" if each.cause == WAS_REMOVED else "its server was down"] = (
                        None
                    )
    return [Gap(node=node, uncovered_hours=total, why="; ".join(causes[node])) for node, total in hours.items()]


def _faults_by_day(losses: Iterable[_Loss], start: datetime, end: datetime) -> dict[date, int]:
    """Merged faults count on the day on which the last of them ended."""
    days = {start.date() + timedelta(days=day): 0 for day in range((end.date() - start.date()).days + 1)}
    for loss in (loss for loss in losses if loss.faults):
        time = (loss.outage.times and loss.outage.end) or loss.outage.start
        days[min(time, end).date()] += loss.faults
    return days
