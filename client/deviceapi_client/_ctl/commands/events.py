"""`events`, which shows the history of a GPU or a node."""

import click

from deviceapi.errors import NotFound
from deviceapi.internal.codec.durations import seconds
from deviceapi_client._ctl.arguments import complete_gpus
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.output.printer import Printer
from deviceapi_client._ctl.session import Session


@click.command()
@click.argument("name", metavar="[GPU]", required=False, shell_complete=complete_gpus)
@click.option("--since", type=seconds, metavar="DURATION", help="Only those of the last 30m, 12h or 7d, say.")
@click.option("-o", "--output", type=click.Choice(["wide", "json", "yaml"]), help="The format, if not a table.")
@click.option("--no-headers", is_flag=True, help="Leave out a table's first line.")
@command
async def events(session: Session, name: str | None, since: float | None, output: str | None, no_headers: bool) -> None:
    """Show what has happened to a GPU, or on the whole node, oldest first.

    To see the events of a GPU that has been removed, give its full UUID.
    """
    if name is None:
        found = await session.events("", since)
    else:
        try:
            found = await session.gpus.events((await session.find_gpu(name)).key, since=since)
        except NotFound:
            found = await session.gpus.events(name.rpartition("/")[2], since=since)
            if not found:
                raise
    Printer(output or "", not no_headers).many(found)
    if not found and output in (None, "wide"):
        click.echo("No events found.", err=True)
    if session.options.cluster:
        oldest = min((event.time for event in found if event.time), default=None)
        seen = f", and the oldest here is of {oldest:%Y-%m-%d %H:%M} UTC" if oldest else ""
        click.echo(
            f"A cluster keeps Events for about an hour{seen}. For more, see 'report', or 'events' on the node.",
            err=True,
        )
