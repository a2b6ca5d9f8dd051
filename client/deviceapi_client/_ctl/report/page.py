"""Writes the report as one web page, which has no script and loads nothing."""

import itertools
from collections import Counter
from collections.abc import Iterable
from html import escape
from importlib.resources import files
from string import Template

from deviceapi.internal.runtime.text import printable
from deviceapi_client._ctl.report.figures import GpuRow, Report
from deviceapi_client._ctl.report.sections import Section, headlines, period_of, sections

# By the class of a GPU's cell in the grid.
_LEGEND = {
    "ok": "In service",
    "was": "In service, after a fault",
    "out": "Out of service",
    "planned": "Planned",
    "unknown": "Unknown",
}
_MOST_LABELLED_NODES = 200
_NUMERIC = {"GPU", "GPUs", "GPUs hit", "Faults", "Hours lost", "GPU-hours", "Availability"}


def as_html(report: Report) -> str:
    present = [row for row in report.gpus if row.state != "removed"]
    counts = Counter(map(_class_of, present))
    busiest = max(report.faults_by_day.values())
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        period=_text(period_of(report)),
        headlines="".join(
            f"<div><h3>{_text(title)}</h3><b>{_text(value)}</b><p>{_text(remark)}</p></div>"
            for title, value, remark in headlines(report)
        ),
        legend="".join(
            f'<span><i class="{name}"></i>{words}: {counts[name]:,}</span>' for name, words in _LEGEND.items()
        ),
        density="few" if report.nodes <= _MOST_LABELLED_NODES else "many",
        grid="".join(_node(name, rows) for name, rows in itertools.groupby(present, key=lambda row: row.node)),
        days="".join(
            f'<div title="{day}: {count}"><i style="height:{100 * count / max(busiest, 1):.0f}%"></i></div>'
            for day, count in report.faults_by_day.items()
        ),
        busiest=busiest,
        first_day=report.start.date(),
        last_day=report.end.date(),
        sections="".join(map(_section, sections(report))),
    )


def _node(name: str, rows: Iterable[GpuRow]) -> str:
    return f'<div title="{_text(name)}"><span>{_text(name)}</span>{"".join(map(_cell, rows))}</div>'


def _cell(row: GpuRow) -> str:
    if (name := _class_of(row)) == "ok":
        return "<i></i>"
    title = f"{row.node}, GPU {row.index}, serial {row.serial}: {row.state}. {row.causes}"
    return f'<i class="{name}" title="{_text(title)}"></i>'


def _class_of(row: GpuRow) -> str:
    return row.state if row.state != "in service" else "was" if row.faults else "ok"


def _section(section: Section) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        classes = (' class="number"' if header in _NUMERIC else "" for header in section.headers)
        return "".join(f"<{tag}{each}>{_text(cell)}</{tag}>" for each, cell in zip(classes, cells, strict=True))

    rows = "".join(f"<tr>{line('td', row)}</tr>" for row in section.rows)
    return (
        f"<section><h2>{_text(section.title)}</h2><table><tr>{line('th', section.headers)}</tr>{rows}</table></section>"
    )


def _text(text: str) -> str:
    return escape(printable(text))
