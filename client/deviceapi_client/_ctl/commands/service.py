"""`clear`, `release` and the commands that accept hardware as it is, which put GPUs back in service."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence

import click

from deviceapi.conditions import find_condition, is_condition_false
from deviceapi.errors import DeadlineExceeded, FailedPrecondition, Invalid, Unavailable, Unimplemented
from deviceapi.internal.codec.durations import seconds
from deviceapi.internal.fleet.needs import Remedy, is_missing, remedy_for
from deviceapi.internal.fleet.summaries import why_not_ready
from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.internal.runtime.text import printable
from deviceapi.internal.vocabulary import LINKS_ACCEPTED, NIC_MISSING, is_check
from deviceapi.v1alpha1 import Condition, Gpu, GpuNode, Nic
from deviceapi_client._ctl.arguments import complete_gpus, gpus_argument, optional_gpus_argument
from deviceapi_client._ctl.command import EXIT_CODES, command
from deviceapi_client._ctl.output.tables import reference
from deviceapi_client._ctl.session import Session


def report(gpu: Gpu, done: str) -> None:
    still = f", but is still out of service: {why_not_ready(gpu)}" if is_condition_false(gpu, "Ready") else ""
    click.echo(printable(f"{reference(gpu)} {done}{still}"))


async def for_each(session: Session, names: Sequence[str], act: Callable[[Gpu], Awaitable[None]]) -> int:
    """Runs `act` on each named GPU, and returns the exit code.

    With --cluster, a request that times out stays pending, so the requests for the remaining GPUs are still made.
    """
    code = 0
    for gpu in [await session.find_gpu(name) for name in names]:
        try:
            await act(gpu)
        except DeadlineExceeded as error:
            if not session.options.cluster:
                raise
            click.echo(f"device-ctl: {printable(str(error))}", err=True)
            code = EXIT_CODES[DeadlineExceeded]
    return code


@click.command("accept-links")
@gpus_argument
@command
async def accept_links(session: Session, names: list[str]) -> int:
    """Accept that GPUs have fewer PCIe lanes or NVLinks than their siblings. A further loss still warns."""
    accepted = Condition(type=LINKS_ACCEPTED, status="True", reason="ByDesign")

    async def accept_one(gpu: Gpu) -> None:
        await session.gpus.set_condition(gpu.key, accepted)
        click.echo(printable(f"{reference(gpu)} is no longer compared with its siblings"))

    return await for_each(session, names, accept_one)


@click.command("accept-nic")
@click.argument("names", metavar="NIC...", nargs=-1, required=True)
@command
async def accept_nic(session: Session, names: list[str]) -> None:
    """Accept network ports as they are now: down, slow or gone. A further loss still warns.

    A NIC may be named by its device, such as mlx5_0.
    """
    for nic in [await session.find(Nic, name) for name in names]:
        accepted = await session.clientset.device_v1alpha1.nics.accept(nic.key)
        status = accepted.status
        now = f"{status.rate_gbps:g} Gb/s" if status.rate_gbps else status.state.lower()
        is_gone = status.state in ("", NIC_MISSING)
        done = "is gone, and is now forgotten" if is_gone else f"is accepted as it is now: {now}"
        click.echo(printable(f"{reference(nic)} ({status.device}) {done}"))


@click.command()
@optional_gpus_argument
@click.option(
    "--all", "everything", is_flag=True, help="Every GPU that has a fault, or that condition, and the node too."
)
@click.option(
    "--condition",
    "types",
    multiple=True,
    metavar="TYPE",
    help="Remove this condition instead, as for an agent that is gone.",
)
@click.option("--action", is_flag=True, help="Remove the action that a client has recommended instead.")
@command
async def clear(session: Session, names: list[str], everything: bool, types: list[str], action: bool) -> int:
    """Clear GPUs' hardware faults, if they pass a probe. A missing GPU is removed, if it is named."""
    if bool(names) == everything:
        raise click.UsageError("give GPUs, or else --all")
    if action and (everything or types or session.options.cluster):
        raise click.UsageError("--action takes GPUs and nothing else, and is given on their node")
    if action:
        return await for_each(session, names, lambda gpu: _clear_action(session, gpu.metadata.name))
    if everything and session.options.cluster and not session.options.node:
        raise click.UsageError("--all is for one node at a time; give --node too")
    if everything and session.options.cluster:
        ready = find_condition(await session.find(GpuNode, session.options.node), "Ready") or Condition()
        if ready.status == "Unknown":
            raise Unavailable(f"the node's faults are unknown: {ready.message}")
    if everything:
        return await _clear_all(session, types)
    return await for_each(session, names, lambda gpu: _clear(session, gpu, types))


async def _clear(session: Session, gpu: Gpu, types: Sequence[str]) -> None:
    for type in types:
        report(await session.gpus.remove_condition(gpu.key, type), f"cleared of {type}")
    if types:
        return
    cleared = await session.gpus.clear_fault(gpu.key)
    if is_missing(cleared):
        click.echo(f"{reference(gpu)} removed")
    else:
        report(cleared, "cleared" if gpu.status.faults else "had no fault")
        actions = {fault.recommended_action for fault in gpu.status.faults}
        if needed := {action for action in actions if remedy_for(action) is not Remedy.PERSON}:
            warning = f"{reference(gpu)} needed {' and '.join(sorted(needed))}, which clear does not do"
            click.echo(f"warning: {warning}; if it has not had that, keep it cordoned", err=True)


async def _clear_action(session: Session, name: str) -> None:
    async def attempt() -> None:
        gpu = await session.gpus.get(name)
        action = gpu.status.client_action if gpu.status.discovered else gpu.status.recommended_action
        if action:
            gpu.status.recommended_action = ""
            report(await session.gpus.update_status(gpu), f"cleared of a client's {action}")
        else:
            report(gpu, "had no client's action")

    await retry_on_conflict(attempt)


async def _clear_the_node(session: Session, types: Sequence[str]) -> bool:
    """Removes these conditions from the GpuNode, and returns whether it had any."""
    present = []
    with contextlib.suppress(Unimplemented):  # NVIDIA's server has no GpuNode.
        for node in await session.select(GpuNode):
            present = [type for type in types if find_condition(node, type) and not is_check(type)]
            for type in present:
                await session.gpu_nodes.remove_condition(node.key, type)
                click.echo(printable(f"{reference(node)} cleared of {type}"))
    return bool(present)


async def _clear_all(session: Session, types: Sequence[str]) -> int:
    """Clears every GPU that has something to clear. One that is still faulty does not stop the others."""
    gpus = [gpu for gpu in await session.select(Gpu) if gpu.status.discovered]
    code = 0
    is_anything_found = await _clear_the_node(session, types)
    for gpu in gpus:
        present = [type for type in types if find_condition(gpu, type)]
        if not (present if types else gpu.status.faults):
            continue
        is_anything_found = True
        try:
            if not types and is_missing(gpu):
                raise FailedPrecondition(f"{gpu.key} is missing; if it was taken out, clear it by its name")
            await _clear(session, gpu, present)
        except FailedPrecondition as error:
            click.echo(f"device-ctl: {printable(str(error))}", err=True)
            code = EXIT_CODES[FailedPrecondition]
    if not is_anything_found:
        click.echo("There is nothing to clear.")
    return code


@click.command()
@click.argument("name", metavar="GPU", shell_complete=complete_gpus)
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--timeout", type=seconds, default="5m", show_default=True, help="When the server takes the driver back regardless."
)
@click.option("--force", is_flag=True, help="Go ahead although pods hold the GPU, or the holders are unknown.")
@click.option("--no-reset", is_flag=True, help="COMMAND is not a reset, so its success must not end the GPU's faults.")
@command
async def release(session: Session, name: str, program: list[str], timeout: float, force: bool, no_reset: bool) -> int:
    """Run COMMAND while the server has the driver closed.

    The GPU is out of service meanwhile, and its UUID is in $GPU_UUID. If COMMAND succeeds the GPU counts as reset, and
    the faults from before COMMAND end if it then passes a probe. A COMMAND that fails gives its own exit code.
    """
    gpu = await session.find_gpu(name)
    async with session.gpus.released(gpu.key, timeout=timeout, force=force) as released:
        started = time.monotonic()  # Nothing tells when in its course the command resets the GPU.
        code = await _run(program, gpu.metadata.name)
        if code == 0 and not no_reset:
            released.report_reset(at=started)
    if code and not no_reset:
        click.echo(f"The command failed with the exit code {code}, so it does not count as a reset.", err=True)
    waits = released.gpu.status.releases
    report(released.gpu, "awaits the end of another release" if waits else "returned")
    if code == 0 and not no_reset and not waits and _has_had_a_faults_xid(released.gpu, since=gpu):
        click.echo("An Xid came while the command ran, perhaps after the reset. Run it again to tell.", err=True)
    return code or (7 if released.gpu.status.faults and not no_reset and not waits else 0)


def _has_had_a_faults_xid(gpu: Gpu, *, since: Gpu) -> bool:
    earlier = {record.code: record.count for record in since.status.xids}
    codes = {fault.xid for fault in gpu.status.faults}
    return any(record.code in codes and record.count > earlier.get(record.code, 0) for record in gpu.status.xids)


async def _run(program: list[str], uuid: str) -> int:
    try:
        child = subprocess.Popen(program, env=os.environ | {"GPU_UUID": uuid})  # noqa: ASYNC220 (it returns at once)
    except OSError as error:
        raise Invalid(f"cannot run {program[0]!r}: {error.strerror}") from None
    # The driver must not reopen while a reset is still running, so forward signals to the command and keep waiting.
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, child.send_signal, number)
            handlers.callback(loop.remove_signal_handler, number)
        code = await asyncio.to_thread(child.wait)
    return 128 - code if code < 0 else code
