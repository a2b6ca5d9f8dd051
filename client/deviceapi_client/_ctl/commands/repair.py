"""`repair`, which shows, pauses, resumes and retries the agents' repair of GPUs."""

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from deviceapi.conditions import find_condition
from deviceapi.errors import AlreadyExists, FailedPrecondition, NotFound
from deviceapi.internal.cluster.leases import LeaseClient, holder_of
from deviceapi.internal.cluster.limits import RecentCount
from deviceapi.internal.codec.resource_versions import FROM_THE_CACHE
from deviceapi.internal.fleet import repairs
from deviceapi.internal.fleet.mirrors import LEASE_PREFIX, SERVER_DOWN, leases_path, path_of
from deviceapi.internal.runtime.text import printable
from deviceapi.internal.vocabulary import READY
from deviceapi.v1alpha1 import Condition, Gpu, GpuNode
from deviceapi_client._ctl.arguments import gpus_argument
from deviceapi_client._ctl.command import command, user_agent
from deviceapi_client._ctl.commands.service import for_each
from deviceapi_client._ctl.output.tables import Table, reference
from deviceapi_client._ctl.session import Session

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Cluster

_REASON_LENGTH = 500


class _Progress(NamedTuple):
    """One GPU's row in `repair status`."""

    node: str
    gpu_index: int
    step: str
    message: str
    staleness: str = ""
    """Why the step may be out of date, or an empty string if it is current."""


@click.group()
def repair() -> None:
    """Inspect and control device-agent's repair of GPUs."""


@repair.command()
@command
async def status(session: Session) -> int:
    """Show the brake, and each GPU that is being repaired or waits for repair.

    It exits with 1 if the brake has tripped, or a GPU needs a person.
    """
    has_tripped = False
    if session.options.cluster:
        cluster = session.cluster()
        live_nodes = set()
        for namespace in await agents_namespaces(cluster):
            pages = cluster.pages(leases_path(namespace), {}, session.options.timeout)
            leases = {lease["metadata"]["name"]: lease async for page in pages for lease in page["items"]}
            has_tripped |= "tripped" in repairs.stops_of(leases.get(repairs.BRAKE, {}))
            live_nodes |= _show_fleet_summary(cluster, namespace, leases)
        gpus = await _mirrored_steps(cluster, session.options.node, live_nodes)
    else:
        found = ((gpu, find_condition(gpu, repairs.PROGRESS)) for gpu in await session.select(Gpu))
        gpus = [
            _Progress(gpu.status.hardware.node_name, gpu.status.hardware.index, step.reason, step.message)
            for gpu, step in found
            if step
        ]
    rows = [
        (node, index, f"{step} ({staleness})" if staleness else step, message)
        for node, index, step, message, staleness in sorted(gpus)
    ]
    if rows:
        Table().show([("NODE", "INDEX", "STEP", "MESSAGE"), *rows])
    else:
        click.echo("No GPU is being repaired, or waits for it.")
    return int(has_tripped or any(gpu.step == repairs.NEEDS_PERSON for gpu in gpus))


def _show_fleet_summary(cluster: "Cluster", namespace: str, leases: dict[str, Any]) -> set[str]:
    """Prints the repair state of one agent namespace, and returns the nodes whose agents are alive."""
    now = cluster.now()
    brake = leases.get(repairs.BRAKE, {})
    labels = {name: lease["metadata"].get("labels", {}) for name, lease in leases.items()}
    holders = {name: holder_of(lease, now) for name, lease in leases.items()}
    agents = [name for name in leases if name.startswith(LEASE_PREFIX)]
    modes = Counter(labels[name].get(repairs.MODE_LABEL, "off") if holders[name] else "silent" for name in agents)
    stops = "; ".join(f"{stop}: {why}" for stop, why in repairs.stops_of(brake).items())
    try:
        counts = [
            len(repairs.nodes_in(RecentCount(counter).read(brake, now)))
            for counter in (repairs.REPAIRS, repairs.FAILURES)
        ]
        last_hour = "nodes with repairs {}, with failures {}".format(*counts)
    except ValueError as error:
        last_hour = str(error)
    idle = "a dry run" if modes["dry-run"] else "not enabled on any node that is reporting"
    slot_holders = sorted(holders[name] for name in leases if repairs.SLOT_LABEL in labels[name] and holders[name])
    Table().show(
        [
            ("Namespace:", namespace),
            ("Repair:", stops or ("running" if modes["on"] else idle)),
            ("Nodes:", ", ".join(f"{count} {mode}" for mode, count in sorted(modes.items()))),
            # Tripping the brake resets the counts.
            ("Last hour:", "" if "tripped" in repairs.stops_of(brake) else last_hour),
            ("Slots:", ", ".join(slot_holders)),
        ]
    )
    click.echo()
    return {holders[name] for name in agents}


async def _mirrored_steps(cluster: "Cluster", node: str, live_nodes: set[str]) -> list[_Progress]:
    """Reads each GPU's repair step from its mirror in the cluster."""
    selector = "status.summary.repair!=" + (f",spec.nodeName={node}" if node else "")
    return [
        _Progress(
            gpu["spec"]["nodeName"],
            gpu["status"]["summary"].get("index", 0),
            condition["reason"],
            condition.get("message", ""),
            _staleness(gpu, live_nodes),
        )
        async for page in cluster.pages(path_of(Gpu._kind), {"fieldSelector": selector})
        for gpu in page["items"]
        for condition in gpu["status"]["conditions"]
        if condition["type"] == repairs.PROGRESS
    ]


def _staleness(gpu: dict[str, Any], live_nodes: set[str]) -> str:
    if gpu["spec"]["nodeName"] not in live_nodes:
        return "node silent"
    reasons = [condition.get("reason") for condition in gpu["status"]["conditions"] if condition["type"] == READY]
    return "server down" if SERVER_DOWN in reasons else ""


async def agents_namespaces(cluster: "Cluster") -> list[str]:
    """Returns the agents' namespaces.

    They come from the GpuNode mirrors, so that a tenant cannot fake the brake with a Lease of the same name.
    """
    pages = cluster.pages(path_of(GpuNode._kind), FROM_THE_CACHE)
    summaries = [node.get("status", {}).get("summary", {}) async for page in pages for node in page["items"]]
    found = sorted({summary["leaseNamespace"] for summary in summaries if "leaseNamespace" in summary})
    if not found:
        raise NotFound("no agent has reported a node; see 'get gpunodes'")
    return found


async def repair_stops(cluster: "Cluster") -> dict[str, str]:
    """Returns why repair is paused or tripped, as `repairs.stops_of` does, across all the agents' namespaces."""
    stops: dict[str, str] = {}
    with contextlib.suppress(NotFound):
        for namespace in await agents_namespaces(cluster):
            with contextlib.suppress(NotFound):  # Repair has never been enabled in this namespace.
                stops |= repairs.stops_of(await LeaseClient(cluster, namespace).get(repairs.BRAKE))
    return stops


def require_whole_fleet(session: Session) -> "Cluster":
    if not session.options.cluster or session.options.node:
        raise click.UsageError("this is for the whole fleet: give --cluster, and no --node")
    return session.cluster()


@repair.command()
@click.option("--reason", default="", help="The reason, which 'repair status' shows.")
@command
async def pause(session: Session, reason: str) -> None:
    """Stop all repair until it is resumed. A reset or a burn-in that is running goes on."""
    cluster = require_whole_fleet(session)
    if len(reason) > _REASON_LENGTH:
        raise click.UsageError(f"--reason has {len(reason)} characters; the limit is {_REASON_LENGTH}")
    why = f"{reason or 'no reason given'} (by {user_agent()}, {cluster.now():%Y-%m-%d %H:%M} UTC)"
    for namespace in await agents_namespaces(cluster):
        leases = LeaseClient(cluster, namespace)
        paused = {"metadata": {"annotations": {repairs.PAUSED: why}}}
        try:
            await leases.patch(repairs.BRAKE, paused)
        except NotFound:  # Repair has never been enabled, so the brake does not exist yet.
            with contextlib.suppress(AlreadyExists):
                await leases.create(repairs.BRAKE, paused)
            await leases.patch(repairs.BRAKE, paused)
        click.echo(f"Repair is paused in {namespace}.")


@repair.command()
@command
async def resume(session: Session) -> None:
    """End a pause, and release a brake that has tripped."""
    cluster = require_whole_fleet(session)
    for namespace in await agents_namespaces(cluster):
        leases = LeaseClient(cluster, namespace)
        stops = {}
        with contextlib.suppress(NotFound):
            brake = await leases.get(repairs.BRAKE)
            if stops := repairs.stops_of(brake):
                lifted = {"metadata": {"annotations": dict.fromkeys((repairs.PAUSED, repairs.TRIPPED))}}
                await leases.patch(repairs.BRAKE, lifted, brake["metadata"]["resourceVersion"])
        was = "; ".join(f"{stop}: {why}" for stop, why in stops.items())
        click.echo(
            printable(
                f"Repair is resumed in {namespace}. It was {was}" if was else f"Repair was not stopped in {namespace}."
            )
        )


@repair.command()
@gpus_argument
@command
async def retry(session: Session, names: list[str]) -> int:
    """Reset the attempts of GPUs that need a person, so that repair tries them again."""

    async def retry_one(gpu: Gpu) -> None:
        step = find_condition(gpu, repairs.PROGRESS)
        if step is None or step.reason not in (repairs.NEEDS_PERSON, repairs.REBOOT_REQUESTED):
            where = f"it is at the step {step.reason}" if step else "the GPU is not under repair"
            raise FailedPrecondition(f"repair has not given up on {gpu.key}: {where}")
        await session.gpus.set_condition(gpu.key, Condition(type=repairs.RETRY, status="True", reason="RetryRequested"))
        click.echo(f"{reference(gpu)} will be tried again; see 'repair status'")

    code = await for_each(session, names, retry_one)
    if session.options.cluster:
        for stop, why in (await repair_stops(session.cluster())).items():
            click.echo(printable(f"No repair starts before 'repair resume', since it is {stop}: {why}"))
    return code
