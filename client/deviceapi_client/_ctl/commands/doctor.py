"""`doctor`, which reports what is wrong with a node or a fleet, and what to do about it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import click

from deviceapi.conditions import find_condition
from deviceapi.errors import ApiError, Unimplemented
from deviceapi.health import Finding, Severity, Source, findings, node_findings
from deviceapi.internal.burn_ins import TEST_SUSPECTED, Verdict, is_current, last_with
from deviceapi.internal.fleet.mirrors import AGENT_READY
from deviceapi.internal.fleet.repairs import NEEDS_PERSON, PROGRESS
from deviceapi.internal.fleet.summaries import reason_of, some
from deviceapi.internal.vocabulary import ADVISORY, FROM_THE_NODE
from deviceapi.v1alpha1 import AuxiliaryDevice, Condition, Gpu, GpuNode
from deviceapi.wire.device_v1alpha1 import CheckList, GpuCount
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.commands.repair import repair_stops
from deviceapi_client._ctl.output.tables import Table, in_display_order
from deviceapi_client._ctl.session import Session

Row = tuple[str, str, str]
"""One line of the report: ok, warn or FAIL; what was checked; and the details."""

_PASSED = {
    "store": "it takes writes",
    "driver": "NVML answers",
    "cdi": "the spec on disk has every GPU",
    "kubelet": "every resource is registered and watched",
    "slices": "the cluster's ResourceSlices are up to date",
    "offers": "every GPU that is in service is in a resource",
    "mig": "the Xids of GPUs in MIG mode can be received",
    "kernel-log": "the server is reading it",
    "nics": "every network port that jobs use is sound",
    "kinds": "every descriptor file is served",
    "configuration": "the latest configuration is in use",
}


@click.command()
@command
async def doctor(session: Session) -> int:
    """Check the socket, driver, GPU count, device nodes, CDI specs, kubelet and configuration."""
    if session.options.cluster:
        return _report(await _fleet_rows(session))
    try:
        gpus = [gpu for gpu in (await session.gpus.list()).items if gpu.status.discovered]
    except ApiError as error:
        Table().show([("FAIL", "socket", str(error))])
        return 1
    rows: list[Row] = [("ok", "socket", "the server answers")]
    try:
        checks = await session.run_checks()
        rows += _server_checks(checks, gpus)
        of_clients = (each for each in node_findings(checks.node) if each.source in (Source.CLIENT, Source.CORDON))
        rows += (_node_condition_row("node", finding) for finding in of_clients)
        rows += map(_auxiliary_row, (await session.clientset.device_v1alpha1.auxiliary_devices.list()).items)
        rows += _gpu_rows(gpus, checks)
        rows += _burn_in_rows("burn-in", gpus)
    except Unimplemented:
        rows.append(("warn", "server", "it is not device-apiserver, so nothing more can be checked"))
    return _report(rows)


def _report(rows: Sequence[Row]) -> int:
    """Prints the rows, and returns the exit code."""
    Table().show(rows)
    return int(any(verdict == "FAIL" for verdict, _, _ in rows))


async def _fleet_rows(session: Session) -> list[Row]:
    """Returns a row for each problem in the fleet, followed by a summary. Healthy nodes get no line."""
    nodes = await session.select(GpuNode)
    rows = list[Row]()
    unknown = set[str]()
    nodes_by_advice = defaultdict[str, list[str]](list)  # One config may earn every node the same advice.
    if not nodes:
        return [("FAIL", "nodes", "no agent has reported; check device-agent's pod and log")]
    for node in nodes:
        for finding in findings(node):
            if finding.source in (Source.CLIENT, Source.CORDON):
                rows.append(_node_condition_row(node.metadata.name, finding))
                continue
            if finding.severity is Severity.UNKNOWN:
                unknown.add(node.metadata.name)
                rows.append(("FAIL", node.metadata.name, finding.message))
                if agent := find_condition(node, AGENT_READY):  # It may say why the node is silent.
                    rows.append(("FAIL", node.metadata.name, f"AgentReady: {agent.message}"))
                break
            if check := find_condition(node, finding.condition):  # A fault is shown by the check that it fails.
                detail = f"{check.type.rpartition('/')[2]}: {finding.message}"
                if check.detail == ADVISORY:
                    nodes_by_advice[detail].append(node.metadata.name)
                else:
                    rows.append(("FAIL", node.metadata.name, detail))
    passing = len(nodes) - len({name for _, name, _ in rows}.union(*nodes_by_advice.values()))
    rows += (("warn", some(names), detail) for detail, names in nodes_by_advice.items())
    gpus = [gpu for gpu in await session.select(Gpu) if gpu.status.hardware.node_name not in unknown]
    unhealthy = [gpu for gpu in gpus if _needs_a_row(gpu)]
    for gpu in filter(_has_findings_of_its_own, unhealthy):
        where = f"{gpu.status.hardware.node_name} gpu {gpu.status.hardware.index}"
        rows.append((_verdict(gpu), where, _with_repair(gpu)))
    by_node = defaultdict[str, list[Gpu]](list)
    for gpu in gpus:
        by_node[gpu.status.hardware.node_name].append(gpu)
    rows += (row for name, its_gpus in by_node.items() for row in _burn_in_rows(f"{name} burn-in", its_gpus))
    for stop, why in (await repair_stops(session.cluster())).items():
        rows.append(("FAIL" if stop == "tripped" else "warn", "repair", f"{stop}: {why}; see 'repair status'"))
    healthy = len(gpus) - len(unhealthy)
    summary = f"{passing} of {len(nodes)} nodes pass every check, and {healthy} GPUs are known to be healthy"
    return [*rows, ("warn" if rows else "ok", "fleet", summary)]


def _server_checks(checks: CheckList, gpus: Sequence[Gpu]) -> Iterator[Row]:
    passed = _PASSED | {"count": _describe_counts(checks.node.gpu_count)}
    if any(check.name == "slices" for check in checks.checks):
        passed["kubelet"] = f"the DRA driver is registered, and has {len(checks.node.claims)} claims prepared"
    is_released = any(gpu.status.releases for gpu in gpus)
    for check in checks.checks:
        if is_released and check.name == "driver" and not check.problem:
            yield "warn", "driver", "it is released for a repair, so no GPU is probed or counted"
            continue
        # A plain user's server may not read the kernel's log.
        verdict = "warn" if check.advisory or check.name == "kernel-log" else "FAIL"
        yield verdict if check.problem else "ok", check.name, check.problem or passed.get(check.name, "")
    if "kubelet" not in [check.name for check in checks.checks]:
        yield "warn", "kubelet", "the device plugin is off; set --kubelet-socket to offer the GPUs to pods"


def _describe_counts(count: GpuCount) -> str:
    bus = f"the PCI bus has {count.pci_bus}" if count.HasField("pci_bus") else "the PCI bus was not counted"
    return f"{count.served} are served, NVML lists {count.nvml}, and {bus}"


def _auxiliary_row(device: AuxiliaryDevice) -> Row:
    name = device.metadata.name
    ready = find_condition(device, "Ready") or Condition()
    if not device.spec.enabled:
        return "ok", name, f"off; its device nodes are {'there' if ready.status == 'True' else 'absent'}"
    return (
        ("ok", name, " ".join(device.status.device_nodes)) if ready.status == "True" else ("FAIL", name, ready.message)
    )


def _gpu_rows(gpus: Sequence[Gpu], checks: CheckList) -> Iterator[Row]:
    unhealthy = [gpu for gpu in gpus if _needs_a_row(gpu)]
    offered = checks.node.gpu_count.offered
    if not gpus:
        yield "FAIL", "gpus", "none was found; check that nvidia-smi lists them, and read the server's log"
    elif unhealthy:
        for gpu in in_display_order(list(filter(_has_findings_of_its_own, unhealthy))):
            index = gpu.status.hardware.index
            yield (
                _verdict(gpu),
                f"gpu {index}",
                f"{_with_repair(gpu)}; see 'device-ctl describe gpu {index}'",
            )
    elif offered < len(gpus):
        yield "warn", "gpus", f"all {len(gpus)} are in service, but the kubelet can give pods only {offered}"
    else:
        yield "ok", "gpus", f"all {len(gpus)} are in service"
    has_a_check = any(check.name == "holders" for check in checks.checks)
    if not (has_a_check or all(gpu.status.allocations_known for gpu in gpus)):
        yield (
            "warn",
            "holders",
            "unknown; give the server the kubelet's pod-resources socket, with --pod-resources-socket",
        )


def _burn_in_rows(subject: str, gpus: Sequence[Gpu]) -> Iterator[Row]:
    """Tells of one node's tests that are suspected or cannot run, since its GPUs may look healthy meanwhile."""
    if suspicion := next(filter(None, (find_condition(gpu, TEST_SUSPECTED) for gpu in gpus)), None):
        yield "FAIL", subject, suspicion.message
    tries = [(gpu, last_with(gpu.status, Verdict.PASSED, Verdict.FAILED, Verdict.NOT_RUN)) for gpu in gpus]
    untested = [
        (gpu, last) for gpu, last in tries if last and last.verdict == Verdict.NOT_RUN and is_current(last, gpu.status)
    ]
    if untested:
        indexes = ", ".join(map(str, sorted(gpu.status.hardware.index for gpu, _ in untested)))
        yield "warn", subject, f"it could not run on GPU {indexes}: {untested[0][1].message}"


def _node_condition_row(subject: str, finding: Finding) -> Row:
    return "FAIL" if finding.severity is Severity.FAULT else "warn", subject, str(finding)


def _has_findings_of_its_own(gpu: Gpu) -> bool:
    """The node's one row speaks for the GPUs that have nothing else against them."""
    found = findings(gpu)
    return not found or any(finding.condition not in FROM_THE_NODE for finding in found)


def _needs_a_row(gpu: Gpu) -> bool:
    needs_a_person = (find_condition(gpu, PROGRESS) or Condition()).reason == NEEDS_PERSON
    is_out = any(finding.severity is not Severity.WARNING for finding in findings(gpu))
    return bool(reason_of(gpu)) or is_out or needs_a_person


def _with_repair(gpu: Gpu) -> str:
    step = find_condition(gpu, PROGRESS)
    return "; ".join(filter(None, (reason_of(gpu), f"repair: {step.reason}" if step else "")))


def _verdict(gpu: Gpu) -> str:
    of_the_hardware = (each for each in findings(gpu) if each.source in (Source.DRIVER, Source.CHECK, Source.BURN_IN))
    return "FAIL" if any(finding.is_out_of_service for finding in of_the_hardware) else "warn"
