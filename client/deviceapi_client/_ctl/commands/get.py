"""`get` and `wait`."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import click

from deviceapi.errors import DeadlineExceeded, Invalid, NotFound
from deviceapi.health import Health, health_of
from deviceapi.internal.codec.durations import seconds
from deviceapi.v1alpha1 import Gpu, GpuNode, Nic
from deviceapi_client import Informer, InformerFactory
from deviceapi_client._ctl.arguments import (
    namespace_option,
    objects_argument,
    selector_option,
)
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.output.printer import Printer
from deviceapi_client._ctl.output.tables import in_display_order, reference
from deviceapi_client._ctl.session import Session, is_ready


@click.command()
@objects_argument
@click.option("-o", "--output", type=click.Choice(["wide", "json", "yaml", "name"]), help="The format, if not a table.")
@selector_option
@click.option("--field-selector", default="", help="Such as status.hardware.numaNode=0.")
@click.option("--not-ready", is_flag=True, help="Only those whose Ready is False or Unknown.")
@click.option("--degraded", is_flag=True, help="Only those that work, but have a warning or a device out of service.")
@click.option("-w", "--watch", is_flag=True, help="Then print each change, until interrupted.")
@click.option("--no-headers", is_flag=True, help="Leave out a table's first line.")
@namespace_option
@click.option("-A", "--all-namespaces", is_flag=True, expose_value=False, help="The default when -n is not given.")
@command
async def get(
    session: Session,
    words: list[str],
    output: str | None,
    selector: str,
    field_selector: str,
    not_ready: bool,
    degraded: bool,
    watch: bool,
    no_headers: bool,
    namespace: str,
) -> None:
    """List gpus, gpunodes, nics, auxiliarydevices, events, or a kind of your own.

    A GPU's NAME may also be its index, or the start of its UUID.
    """
    kind, names = await session.split(words)
    if names and (selector or field_selector or not_ready or degraded):
        raise click.UsageError("give names or selectors, not both")
    if not_ready and not kind._kind.has_conditions:
        raise Invalid(f"a {kind._kind.name} has no conditions")
    if degraded and kind not in (Gpu, GpuNode, Nic):
        raise Invalid("--degraded is for gpus, gpunodes and nics")

    def is_selected(obj: Any) -> bool:
        if degraded and health_of(obj) is Health.DEGRADED:
            return True
        return not is_ready(obj) if not_ready else not degraded

    printer = Printer(output or "", not no_headers)
    if names:
        objects = [await session.find(kind, name, namespace) for name in names]
    else:
        listed = await session.select(kind, namespace, selector, field_selector, not_ready=not_ready and not degraded)
        objects = list(filter(is_selected, listed))
    if watch:
        async with InformerFactory(session.clientset) as informers:
            informer = informers.informer_for(
                kind, namespace=namespace, label_selector=selector, field_selector=session.scoped(kind, field_selector)
            )
            keys = {obj.key for obj in objects}
            await _print_changes(informer, lambda obj: obj.key in keys if names else is_selected(obj), printer)
    elif len(names) == 1:
        printer.one(objects[0])
    else:
        printer.many(objects)
        if not objects and output in (None, "wide"):
            click.echo(f"No {kind._kind.plural} found.", err=True)


async def _print_changes(informer: Informer[Any], is_wanted: Callable[[Any], bool], printer: Printer) -> None:
    # The handlers only queue changes. Printing happens in this task, so that a closed pipe ends the command.
    changes: asyncio.Queue[tuple[Any, str]] = asyncio.Queue()
    await informer.wait_for_sync()
    await informer.add_event_handler(
        on_add=lambda obj: changes.put_nowait((obj, "")),
        on_update=lambda _, obj: changes.put_nowait((obj, "")),
        on_delete=lambda obj: changes.put_nowait((obj, "<gone>")),
    ).wait_for_sync()
    first = [changes.get_nowait()[0] for _ in range(changes.qsize())]
    wanted = list(filter(is_wanted, in_display_order(first)))
    printer.stream(wanted)
    shown = {obj.key for obj in wanted}
    while True:
        obj, event = await changes.get()
        if is_wanted(obj) or obj.key in shown:  # An object that stops matching is shown one last time.
            printer.stream([obj], event)
        if is_wanted(obj) and not event:
            shown.add(obj.key)
        else:
            shown.discard(obj.key)


@click.command()
@objects_argument
@click.option("--for", "goal", required=True, metavar="condition=TYPE[=STATUS]|delete", help="What to wait for.")
@click.option("--all", "everything", is_flag=True, help="Wait for every object of the kind.")
@selector_option
@click.option("--timeout", type=seconds, default="30s", show_default=True, help="The total time to wait.")
@namespace_option
@command
async def wait(
    session: Session, words: list[str], goal: str, everything: bool, selector: str, timeout: float, namespace: str
) -> None:
    """Wait until objects have a condition, or are deleted."""
    wanted = re.fullmatch(r"condition=([^=]+)(?:=(true|false|unknown))?|delete", goal, re.IGNORECASE)
    if not wanted:
        raise click.BadParameter("write condition=Ready, condition=Ready=False or delete", param_hint="--for")
    kind, names = await session.split(words)
    if bool(names) == (everything or bool(selector)):
        raise click.UsageError("give names, or else --all or a selector")
    type = wanted[1]
    status = (wanted[2] or "True").title()
    if type and not kind._kind.has_conditions:
        raise Invalid(f"a {kind._kind.name} has no conditions")
    objects = [] if names else await session.select(kind, namespace, selector)
    for name in names:
        try:
            objects.append(await session.find(kind, name, namespace))
        except NotFound:
            if type:
                raise
    if type and not objects:
        raise NotFound(f"no {kind._kind.plural} match")

    def is_met(obj: Any) -> bool:
        return bool(type) and any(
            (condition.type.lower(), condition.status) == (type.lower(), status) for condition in obj.status.conditions
        )

    deadline = asyncio.get_running_loop().time() + timeout
    for obj in in_display_order(objects):
        try:
            if not is_met(obj):
                left = max(deadline - asyncio.get_running_loop().time(), 0)
                await session.wait_until(obj, is_met, goal, left)
        except NotFound:
            if type:
                raise
        except DeadlineExceeded:
            raise DeadlineExceeded(f"{reference(obj)} did not meet {goal} within {timeout:g} s") from None
        click.echo(f"{reference(obj)} condition met")
