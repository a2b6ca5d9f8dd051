"""`cordon` and `uncordon`, of single GPUs or of a whole node."""

import re
from collections.abc import Sequence

import click

from deviceapi.conditions import find_condition
from deviceapi.health import findings
from deviceapi.internal.fleet.summaries import holders_of
from deviceapi.internal.runtime.text import printable, quote
from deviceapi.internal.vocabulary import CORDON, cordon_type
from deviceapi.v1alpha1 import Condition, Gpu, GpuNode
from deviceapi_client._ctl.arguments import optional_gpus_argument
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.commands.service import for_each, report
from deviceapi_client._ctl.output.tables import reference
from deviceapi_client._ctl.session import Session


def _cordon_type(_: click.Context, __: click.Parameter, holder: str) -> str:
    if holder and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}", holder):
        raise click.BadParameter("give up to 48 letters, digits, '-', '_' and '.', that begin with a letter or digit")
    return cordon_type(holder)


_as_option = click.option(
    "--as",
    "type",
    default="",
    metavar="NAME",
    callback=_cordon_type,
    help="Use a separate cordon called NAME, independent of any other.",
)


def _check_subject(session: Session, names: Sequence[str], whole_node: bool) -> None:
    if bool(names) == whole_node:
        raise click.UsageError("give GPUs, or else --all")
    if whole_node and session.options.cluster and not session.options.node:
        raise click.UsageError("--all is for one node at a time; give --node too")


@click.command()
@optional_gpus_argument
@click.option("--all", "whole_node", is_flag=True, help="The whole node. That also stops its repair and its alerts.")
@click.option("--reason", default="", help="The reason, which 'get' and 'describe' show.")
@_as_option
@command
async def cordon(session: Session, names: list[str], whole_node: bool, reason: str, type: str) -> int:
    """Take GPUs out of service. Pods that hold them keep running."""
    _check_subject(session, names, whole_node)
    condition = Condition(type=type, status="False", reason="Cordoned", message=reason)

    async def cordon_one(gpu: Gpu) -> None:
        _report_cordon(gpu, condition, [await session.gpus.set_condition(gpu.key, condition)])

    if not whole_node:
        return await for_each(session, names, cordon_one)
    node = await session.gpu_node()
    await session.gpu_nodes.set_condition(node.key, condition)
    _report_cordon(node, condition, await session.select(Gpu))
    return 0


def _report_cordon(before: Gpu | GpuNode, cordon: Condition, gpus: Sequence[Gpu]) -> None:
    remarks = []
    earlier = find_condition(before, cordon.type)
    if earlier and earlier.status == "False" and earlier.message not in ("", cordon.message):
        advice = "; to keep both, cordon with --as NAME" if cordon.type == CORDON else ""
        remarks.append(f"this replaces the reason {quote(earlier.message)}{advice}")
    if pods := ", ".join(dict.fromkeys(pod for gpu in gpus for pod in holders_of(gpu) if pod != "<unknown>")):
        remarks.append(f"still held by {pods}")
    click.echo(printable("; ".join([f"{reference(before)} cordoned", *remarks])))


@click.command()
@optional_gpus_argument
@click.option("--all", "whole_node", is_flag=True, help="End 'cordon --all'. The cordons of single GPUs stay.")
@_as_option
@command
async def uncordon(session: Session, names: list[str], whole_node: bool, type: str) -> int:
    """Lift a cordon. Faults, other holds and agents' conditions stay."""
    _check_subject(session, names, whole_node)

    async def uncordon_one(gpu: Gpu) -> None:
        has_no_such_hold = type != CORDON and not find_condition(gpu, type)
        report(
            await session.gpus.remove_condition(gpu.key, type), "had no such hold" if has_no_such_hold else "uncordoned"
        )

    if not whole_node:
        return await for_each(session, names, uncordon_one)
    before = await session.gpu_node()
    node = await session.gpu_nodes.remove_condition(before.key, type)
    remarks = [f"{reference(node)} {'uncordoned' if find_condition(before, type) else 'had no such cordon'}"]
    if holds := [str(finding) for finding in findings(node) if finding.is_out_of_service]:
        remarks.append(f"it is still out of service: {'; '.join(holds)}")
    if own := [str(gpu.status.hardware.index) for gpu in await session.select(Gpu) if find_condition(gpu, type)]:
        remarks.append(f"these GPUs keep a cordon of their own: {', '.join(own)}")
    click.echo(printable("; ".join(remarks)))
    return 0
