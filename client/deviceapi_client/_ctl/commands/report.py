"""`report`, which says what failed, what it cost, and which GPUs to send back."""

import csv
import gc
import io
from datetime import timedelta

import click
import msgspec

from deviceapi.internal.codec.durations import seconds
from deviceapi.internal.records import KEPT_FOR
from deviceapi.internal.runtime.text import printable
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.output.tables import Table
from deviceapi_client._ctl.report.figures import GpuRow, Report, report_on
from deviceapi_client._ctl.report.loading import load
from deviceapi_client._ctl.report.page import as_html
from deviceapi_client._ctl.report.sections import headlines, period_of, sections
from deviceapi_client._ctl.session import Session

_FORMULA_STARTS = ("=", "+", "-", "@")


def period(text: str) -> timedelta:
    if not 0 < seconds(text) <= KEPT_FOR.total_seconds():
        raise ValueError(f"must be above 0 and at most {KEPT_FOR.days}d, which is as far back as the records go")
    return timedelta(seconds=seconds(text))


@click.command()
@click.option("--since", type=period, default="30d", show_default=True, metavar="DURATION", help="Up to 90d.")
@click.option("-o", "--output", type=click.Choice(["json", "csv", "html"]), help="The format, if not tables.")
@command
async def report(session: Session, since: timedelta, output: str | None) -> None:
    """Show the GPU-hours that were lost, their causes, the worst GPUs, and those to send back."""
    gc.disable()  # A fleet is millions of objects with no cycle, over which the collector would pass again and again.
    try:
        figures = report_on(await load(session), since)
    finally:
        gc.enable()
    if output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(figures)))
    elif output:
        click.echo((_as_csv(figures) if output == "csv" else as_html(figures)).encode(), nl=False)
    else:
        _show(figures)


def _show(figures: Report) -> None:
    click.echo(f"{period_of(figures)}\n")
    Table().show(
        [(f"{title}:", f"{value} ({remark})" if remark else value) for title, value, remark in headlines(figures)]
    )
    for section in sections(figures):
        click.echo(f"\n{section.title}:")
        Table(indent="  ").show([[header.upper() for header in section.headers], *section.rows])


def _as_csv(figures: Report) -> str:
    """One row for each GPU."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(GpuRow.__struct_fields__)
    writer.writerows(map(_cell, msgspec.structs.astuple(row)) for row in figures.gpus)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts as a formula does."""
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
    return round(value, 3) + 0.0 if isinstance(value, float) else value
