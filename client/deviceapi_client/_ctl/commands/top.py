"""`top`, which shows the GPUs' current readings."""

import asyncio
import json

import click

from deviceapi.internal.codec.json import fields_to_json
from deviceapi.internal.fleet.summaries import holders_of
from deviceapi.objects import to_wire
from deviceapi.v1alpha1 import Gpu, Readings
from deviceapi_client._ctl.arguments import complete_gpus
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.output.tables import Table, in_display_order
from deviceapi_client._ctl.session import Session


@click.command()
@click.argument("names", metavar="[GPU]...", nargs=-1, shell_complete=complete_gpus)
@click.option("-o", "--output", type=click.Choice(["json"]), help="The format, if not a table.")
@click.option("--no-headers", is_flag=True, help="Leave out a table's first line.")
@command
async def top(session: Session, names: list[str], output: str | None, no_headers: bool) -> None:
    """Show temperature, power, clocks and utilization. A dash marks a value that the GPU cannot report."""
    gpus = [await session.find_gpu(name) for name in names]
    gpus = gpus or in_display_order([gpu for gpu in (await session.gpus.list()).items if gpu.status.discovered])
    taken = zip(gpus, await asyncio.gather(*(session.gpus.readings(gpu.key) for gpu in gpus)), strict=True)
    if output:
        click.echo(
            json.dumps({gpu.metadata.name: fields_to_json(to_wire(readings)) for gpu, readings in taken}, indent=2)
        )
    elif rows := [_row(gpu, readings) for gpu, readings in taken]:
        Table().show([*([] if no_headers else [list(rows[0])]), *(list(row.values()) for row in rows)])
    else:
        click.echo("No gpus found.", err=True)


def _row(gpu: Gpu, readings: Readings) -> dict[str, object]:
    used = readings.memory_used_bytes
    total = gpu.status.hardware.memory_bytes
    return {
        "INDEX": gpu.status.hardware.index,
        "NAME": gpu.metadata.name,
        "TEMP": _with_unit(readings.temperature_celsius, "C"),
        "POWER": _with_unit(readings.power_watts, "W"),
        "LIMIT": _with_unit(readings.power_limit_watts, "W"),
        "USE": _with_unit(readings.utilization_percent, "%"),
        "MEMORY": "" if used is None else f"{used >> 20}/{total >> 20}Mi",
        "CLOCK": _with_unit(readings.sm_clock_mhz, "MHz"),
        "SLOWED-BY": ",".join(readings.clock_reasons),
        "HOLDERS": ",".join(holders_of(gpu)),
    }


def _with_unit(value: float | None, unit: str) -> str:
    return "" if value is None else f"{value:.0f}{unit}"
