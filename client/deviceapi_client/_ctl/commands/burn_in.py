"""`burn-in`, which asks a node's agent to test GPUs."""

import contextlib

import click

from deviceapi.conditions import find_condition
from deviceapi.errors import FailedPrecondition, NotFound
from deviceapi.internal import burn_ins
from deviceapi.internal.burn_ins import REQUESTED, WAIVED, Verdict, last_with
from deviceapi.internal.cluster.leases import LeaseClient
from deviceapi.internal.codec.durations import seconds
from deviceapi.internal.fleet.summaries import holders_of
from deviceapi.internal.runtime.text import printable
from deviceapi.internal.vocabulary import BURN_IN_READY
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_client._ctl.arguments import optional_gpus_argument
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.commands.repair import agents_namespaces, require_whole_fleet
from deviceapi_client._ctl.commands.service import for_each, report
from deviceapi_client._ctl.output.tables import reference
from deviceapi_client._ctl.session import Session


@click.command("burn-in")
@optional_gpus_argument
@click.option(
    "--wait", type=seconds, metavar="DURATION", help="Wait this long for each result. Exits with 7 unless it passes."
)
@click.option("--waive", is_flag=True, help="Test nothing: open the GPU's gate, or overrule its failure.")
@click.option(
    "--resume", is_flag=True, help="With --cluster and no GPU: trust a test again that many nodes have failed."
)
@command
async def burn_in(session: Session, names: list[str], wait: float | None, waive: bool, resume: bool) -> int:
    """Have GPUs tested as soon as no pod holds them. Their node needs device-agent --burn-in."""
    if bool(names) == resume or sum((wait is not None, waive, resume)) > 1:
        raise click.UsageError("give GPUs, with at most one of --wait and --waive, or else --resume")
    if resume:
        await _resume(session)
        return 0
    asked: list[Gpu] = []

    async def waive_one(gpu: Gpu) -> None:
        waiver = Condition(type=BURN_IN_READY, status="True", reason=WAIVED, message="it has not passed a test")
        report(await session.gpus.set_condition(gpu.key, waiver), "has its burn-in waived")

    async def ask_for_one(gpu: Gpu) -> None:
        if not gpu.status.discovered:
            raise FailedPrecondition(f"{gpu.key} is plain data, and no GPU of this node")
        await session.gpus.set_condition(gpu.key, Condition(type=REQUESTED, status="True", reason="Requested"))
        asked.append(gpu)
        click.echo(printable(f"{reference(gpu)} will be tested{_when(gpu)}"))

    async def wait_for_one(gpu: Gpu) -> None:
        before = next(each for each in asked if each.key == gpu.key)
        await _report_result(session, before, wait or 0)

    code = await for_each(session, names, waive_one if waive else ask_for_one)
    return code if code or wait is None else await for_each(session, names, wait_for_one)


def _when(gpu: Gpu) -> str:
    if not gpu.status.allocations_known:
        return " once the kubelet has said that no pod holds it"
    if holders := holders_of(gpu):
        return f" once {', '.join(holders)} has ended; cordon it to keep the next pod away"
    return " once its fault has ended" if gpu.status.faults else ""


async def _report_result(session: Session, before: Gpu, timeout: float) -> None:
    gpu = await session.gpus.wait_for(before.key, lambda gpu: not find_condition(gpu, REQUESTED), timeout=timeout)
    result = last_with(gpu.status, Verdict.PASSED, Verdict.FAILED, Verdict.NOT_RUN)
    known = {each.id for each in before.status.burn_ins}
    if result is None or result.id in known:
        raise FailedPrecondition(f"{gpu.key} was not tested; see its events")
    if result.verdict != Verdict.PASSED:
        what = "has failed" if result.verdict == Verdict.FAILED else "could not be tested"
        raise FailedPrecondition(f"{gpu.key} {what}: {burn_ins.describe(result)}")
    click.echo(printable(f"{reference(gpu)} has passed: {burn_ins.describe(result)}"))


async def _resume(session: Session) -> None:
    cluster = require_whole_fleet(session)
    forgotten = {"metadata": {"annotations": dict.fromkeys((burn_ins.SUSPECTED_IN_FLEET, burn_ins.FAILURES))}}
    for namespace in await agents_namespaces(cluster):
        with contextlib.suppress(NotFound):  # No test has ever failed there.
            await LeaseClient(cluster, namespace).patch(burn_ins.BRAKE, forgotten)
        click.echo(f"Routine tests go on in {namespace}, within two minutes.")
