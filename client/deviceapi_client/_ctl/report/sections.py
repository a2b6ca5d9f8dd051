"""The report's sentences and tables, which the terminal and the web page share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from deviceapi_client._ctl.report.figures import WORST, Gap, GpuRow, Group, Report

_NAMED_NODES = 8


class Section(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def period_of(report: Report) -> str:
    gpus = sum(row.state != "removed" for row in report.gpus)
    period = f"{report.start:%Y-%m-%d %H:%M} to {report.end:%Y-%m-%d %H:%M} UTC"
    return f"{_count(gpus, 'GPU')} on {_count(report.nodes, 'node')}, {period}"


def headlines(report: Report) -> list[tuple[str, str, str]]:
    """Returns each figure's title, its value, and a remark."""
    whole = report.covered_hours + report.uncovered_hours
    mean = "" if report.mean_hours_to_repair is None else f"median; the mean is {_span(report.mean_hours_to_repair)}"
    estimated = ", partly estimated" if report.is_estimated else ""
    return [
        (
            "Availability",
            _percent(report.availability, 3),
            f"of the {_percent(report.covered_hours / whole if whole else None)} that records cover",
        ),
        ("GPU-hours lost", _hours(report.lost_hours), f"and {_hours(report.planned_hours)} planned{estimated}"),
        ("Faults", f"{report.faults:,}", f"which hit {_count(report.pods_hit, 'pod')}"),
        ("Time to repair", _span(report.median_hours_to_repair), mean),
        ("Mended with no person", _percent(report.mended_with_no_person), "of the faults that have ended"),
        ("GPU-hours not covered", _hours(report.uncovered_hours), f"{_count(len(report.silent_nodes), 'node')} silent"),
    ]


def sections(report: Report) -> Iterator[Section]:
    """Yields those that have rows."""
    where = ["Node", "GPU", "Serial", "UUID"]
    found = (
        Section(
            "Meet NVIDIA's criteria for a return",
            [*where, "Grounds"],
            [[*_where(row), row.grounds_for_return] for row in report.to_return],
        ),
        Section(
            "Repeat offenders",
            [*where, "Causes"],
            [[*_where(row), row.causes] for row in report.repeat_offenders],
        ),
        _groups("By cause", "Cause", report.by_cause),
        _groups("By product", "Product", report.by_product),
        _groups("By driver", "Driver", report.by_driver),
        Section(
            "Worst GPUs",
            [*where, "Faults", "Hours lost", "Now", "Causes"],
            [
                [*_where(row), str(row.faults), _hours(row.lost_hours), row.state, row.causes]
                for row in report.worst_gpus
            ],
        ),
        _groups("Worst nodes", "Node", report.worst_nodes),
        Section(
            "Jobs that had errors on many GPUs, which is the job's fault",
            ["Job", "GPUs"],
            [[each.job, str(each.gpus)] for each in report.faulty_jobs[:WORST]],
        ),
        Section("Not covered, and not counted as healthy", ["Why", "GPU-hours", "Nodes"], _gap_rows(report)),
    )
    return (section for section in found if section.rows)


def _groups(title: str, header: str, groups: Sequence[Group]) -> Section:
    rows = [[each.name, f"{each.gpus:,}", f"{each.faults:,}", _hours(each.lost_hours)] for each in groups]
    if all(each.availability is None for each in groups):
        return Section(title, [header, "GPUs hit", "Faults", "Hours lost"], rows)
    rows = [[*row, _percent(each.availability, 3)] for row, each in zip(rows, groups, strict=True)]
    return Section(title, [header, "GPUs", "Faults", "Hours lost", "Availability"], rows)


def _gap_rows(report: Report) -> list[list[str]]:
    """Silent nodes are all named. Of the nodes that share another cause, JSON names the rest."""
    by_cause = defaultdict[str, list[Gap]](list)
    for gap in report.gaps:
        by_cause[gap.why].append(gap)
    rows = []
    for why, gaps in by_cause.items():
        named = gaps if gaps[0].node in report.silent_nodes else gaps[:_NAMED_NODES]
        rest = f" and {len(gaps) - len(named):,} more" if len(named) < len(gaps) else ""
        rows.append(
            [why, _hours(sum(gap.uncovered_hours for gap in gaps)), ", ".join(gap.node for gap in named) + rest]
        )
    return rows


def _where(row: GpuRow) -> list[str]:
    return [row.node, str(row.index), row.serial, row.uuid]


def _hours(hours: float) -> str:
    return f"{hours:,.1f}"


def _span(hours: float | None) -> str:
    return "-" if hours is None else f"{hours * 60:.0f} min" if hours < 1 else f"{hours:,.1f} h"


def _percent(share: float | None, decimals: int = 0) -> str:
    """It rounds down, so that only the whole shows as 100%. Only nothing shows as 0%."""
    if share is None:
        return "-"
    steps = int(round(share, 9) * 10 ** (decimals + 2))
    if share > 0 and steps == 0:
        return f"<{1 / 10**decimals:.{decimals}f}%"
    return f"{steps / 10**decimals:.{decimals}f}%"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
