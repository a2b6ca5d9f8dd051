"""`describe` and `topology`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click

from deviceapi.errors import Unimplemented
from deviceapi.internal import burn_ins
from deviceapi.v1alpha1 import Condition, Event, Gpu, Nic
from deviceapi_client._ctl.arguments import namespace_option, objects_argument, selector_option
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.output.advice import action_with_advice, how_to_reach_the_node, nic_advice, silence_of
from deviceapi_client._ctl.output.printer import Printer
from deviceapi_client._ctl.output.tables import Table, age, in_display_order
from deviceapi_client._ctl.session import Session

_RECENT_EVENTS = 10
_RECENT_REPORTS = 5
# The abbreviations that `nvidia-smi topo -m` uses.
_PCIE = {"Board": "BRD", "Switch": "PIX", "Switches": "PXB", "HostBridge": "PHB", "NumaNode": "NODE", "System": "SYS"}


@click.command()
@objects_argument
@selector_option
@namespace_option
@command
async def describe(session: Session, words: list[str], selector: str, namespace: str) -> None:
    """Show everything about some objects."""
    kind, names = await session.split(words)
    objects = [await session.find(kind, name, namespace) for name in names]
    for number, obj in enumerate(objects or await session.select(kind, namespace, selector)):
        if number:
            click.echo()
        if isinstance(obj, Gpu):
            _describe_gpu(obj)
            await _show_recent_events(session, obj)
        elif isinstance(obj, Nic):
            _describe_nic(obj)
        else:
            Printer("yaml", headers=False).one(obj)


def _describe_gpu(gpu: Gpu) -> None:
    status = gpu.status
    hardware = gpu.status.hardware
    metadata = gpu.metadata
    facts: dict[str, object] = {"Name": metadata.name, "Version": metadata.resource_version}
    if hardware:
        facts |= {
            "Node": hardware.node_name,
            "Product": hardware.product_name,
            "Serial": hardware.serial,
            "Memory": f"{hardware.memory_bytes >> 20} MiB",
            "Index": f"{hardware.index} (/dev/nvidia{hardware.minor_number})",
            "PCI address": hardware.pci_address,
            "NUMA node": "" if hardware.numa_node is None else hardware.numa_node,
            "Driver": hardware.driver_version + (f" (CUDA {hardware.cuda_version})" if hardware.cuda_version else ""),
            "Architecture": f"{hardware.architecture} {hardware.compute_capability}".strip(),
        }
    for title, pairs in (("Labels", metadata.labels), ("Annotations", metadata.annotations)):
        facts[title] = ", ".join(f"{key}={value}" for key, value in sorted(pairs.items()))
    if status.last_reset_time:
        facts["Last reset"] = _when(status.last_reset_time)
    if (record := status.record).first_seen:
        totals = record.faults, round(record.seconds_out / 3600, 1), record.failed_tests, record.job_reports
        facts["Record"] = (
            "faults {}, hours out {}, failed tests {}, jobs' reports {}".format(*totals)
            + f", since {record.first_seen:%Y-%m-%d}"
        )
    facts |= _burn_in_facts(gpu)
    _show_facts(facts | _advice_facts(action_with_advice(gpu), gpu))
    _show_conditions(status.conditions)
    faults = [
        (fault.reason, _when(fault.time), fault.recommended_action, fault.mig_uuid, fault.message)
        for fault in status.faults
    ]
    _section("Faults", "REASON SINCE ACTION MIG MESSAGE", faults)
    _section(
        "Xids",
        "CODE COUNT LAST",
        [(xid.code, xid.count, _when(max(xid.times, default=None))) for xid in status.xids],
    )
    holders = [
        (held.namespace, held.pod or held.pod_uid, held.container, held.device_id, _when(held.confirmed_time))
        for held in status.allocations
    ]
    unknown = status.discovered and not status.allocations_known
    _section(
        "Holders",
        "NAMESPACE POD CONTAINER DEVICE CONFIRMED",
        holders,
        f"unknown: {silence_of(gpu) or 'the kubelet has not answered'}" if unknown else "",
    )
    vitals = [(field.name, getattr(status.vitals, field.name)) for field in dataclasses.fields(status.vitals)]
    if status.discovered:
        _section(
            "Vitals", "VITAL VALUE", [(name, _yes_or_no(value)) for name, value in vitals if value not in (None, [])]
        )
    if status.checks:
        checks = [
            (check.name, _yes_or_no(check.failing), _when(check.since), _yes_or_no(check.raised), check.message)
            for check in status.checks
        ]
        _section("Checks", "NAME FAILING SINCE RAISED MESSAGE", checks)
    if hardware.mig_devices:
        migs = [(mig.index, mig.uuid, mig.profile, mig.healthy) for mig in hardware.mig_devices]
        _section("MIG devices", "INDEX UUID PROFILE HEALTHY", migs)
    if status.record.outages:
        outages = [
            (
                _when(each.start),
                _when(each.end),
                each.kind,
                each.cause,
                each.xid or "",
                each.times or 1,
                each.ended_by,
                ",".join(each.pods),
            )
            for each in status.record.outages
        ]
        _section("Outages", "START END KIND CAUSE XID TIMES ENDED-BY PODS", outages)
    if status.releases:
        releases = [(release.id, release.deadline, _yes_or_no(release.ended)) for release in status.releases]
        _section("Releases", "ID DEADLINE ENDED", releases)


def _describe_nic(nic: Nic) -> None:
    status = nic.status
    best = status.history
    _show_facts(
        {
            "Name": nic.metadata.name,
            "Device": f"{status.device}, port {nic.spec.port}",
            "PCI address": nic.spec.pci_address,
            "Model": status.model,
            "NUMA node": "" if status.numa_node is None else status.numa_node,
            "Role": status.role,
            "Link": status.link_layer,
            "State": status.state + (f" ({status.physical_state})" if status.physical_state else ""),
            "Rate": f"{status.rate_gbps:g} Gb/s, and at best {best.best_rate_gbps:g}",
            "PCIe lanes": f"{status.pcie_width}, and at best {best.best_pcie_width}",
            "GPUs": ", ".join(status.near_gpus),
            **_advice_facts(nic_advice(nic), nic),
        }
    )
    _show_conditions(status.conditions)
    problems = [(each.reason, _yes_or_no(each.takes_gpus_out), each.message) for each in status.problems]
    _section("Problems", "REASON TAKES-GPUS-OUT MESSAGE", problems)


def _advice_facts(advice: str, obj: Gpu | Nic) -> dict[str, object]:
    how = how_to_reach_the_node(advice, obj)
    return {"Action": advice, "On the node": how} if how else {"Action": advice}


def _show_facts(facts: dict[str, object]) -> None:
    Table().show([(f"{title}:", value) for title, value in facts.items()])


def _show_conditions(conditions: Sequence[Condition]) -> None:
    rows = [
        (
            each.type,
            each.status,
            _when(each.last_transition_time),
            each.reason,
            each.writer,
            _message_with_details(each),
        )
        for each in conditions
    ]
    _section("Conditions", "TYPE STATUS SINCE REASON WRITER MESSAGE", rows)


def _burn_in_facts(gpu: Gpu) -> dict[str, str]:
    """A test that came to no verdict is shown beside the last one that did, and never in its place."""
    status = gpu.status
    facts = {}
    if status.burn_ins:
        facts["Burn-in"] = "never tested"
    if last := burn_ins.last_with(status, burn_ins.Verdict.PASSED, burn_ins.Verdict.FAILED):
        outdated = "" if burn_ins.is_current(last, status) else ", before its last reboot, reset or new driver"
        facts["Burn-in"] = f"{last.verdict} {_when(last.end_time)}{outdated}: {burn_ins.describe(last)}"
    if status.burn_ins and (tried := status.burn_ins[-1]) is not last:
        facts["Last try"] = f"{tried.verdict} {_when(tried.end_time)}: {tried.message}"
    if running := status.running_burn_in:
        whose = "" if running.gpu_uuid == gpu.spec.uuid else f", beside {running.gpu_uuid}"
        facts["Under test"] = f"{running.cause}{whose}, since {_when(running.begin_time)}"
    return facts


def _message_with_details(condition: Condition) -> str:
    details: list[str] = [condition.recommended_action] if condition.recommended_action else []
    if condition.expire_time and condition.status == "True":
        details.append(f"expires {condition.expire_time:%Y-%m-%dT%H:%M:%SZ}")
    return f"{condition.message} ({', '.join(details)})".strip() if details else condition.message


async def _show_recent_events(session: Session, gpu: Gpu) -> None:
    with contextlib.suppress(Unimplemented):  # NVIDIA's server has no events.
        events = await session.gpus.events(gpu.key)
        headers = "TIME SEVERITY REASON COUNT WRITER MESSAGE"
        _section("Events", headers, [_event_row(event) for event in events if not event.report][-_RECENT_EVENTS:])
        # Reports have their own section, so that no job can push a fault out of sight.
        if reports := [_event_row(event) for event in events if event.report]:
            _section("Jobs' reports", headers, reports[-_RECENT_REPORTS:])


def _event_row(event: Event) -> tuple[object, ...]:
    return _when(event.time), event.severity, event.reason, event.count, event.writer, event.message


def _section(title: str, headers: str, rows: Sequence[Sequence[Any]], note: str = "") -> None:
    click.echo(f"{title}: {note or ('' if rows else 'none')}".rstrip())
    if rows:
        Table(indent="  ").show([headers.split(), *rows])


def _yes_or_no(value: object) -> object:
    return ("yes" if value else "no") if isinstance(value, bool) else value


def _when(time: datetime | None) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ} ({age(time)} ago)" if time else ""


@click.command()
@command
async def topology(session: Session) -> None:
    """Show how the GPUs are linked to each other."""
    gpus: list[Gpu] = in_display_order([gpu for gpu in (await session.gpus.list()).items if gpu.status.discovered])
    titles = [f"GPU{gpu.status.hardware.index}" for gpu in gpus]
    rows = [
        [
            title,
            *(_link(gpu, peer) for peer in gpus),
            "" if gpu.status.hardware.numa_node is None else gpu.status.hardware.numa_node,
        ]
        for title, gpu in zip(titles, gpus, strict=True)
    ]
    Table().show([[" ", *titles, "NUMA"], *rows])
    click.echo(
        "\nNV# = that many NVLinks, direct or through NVSwitch. Otherwise the PCIe path:"
        "\nBRD = one board, PIX = one switch, PXB = several switches, PHB = a host bridge,"
        "\nNODE = within a NUMA node, SYS = across NUMA nodes."
    )


def _link(gpu: Gpu, peer: Gpu) -> str:
    for link in gpu.status.hardware.links:
        if link.peer_uuid == peer.metadata.name:
            nvlinks = link.nvlinks + min(gpu.status.hardware.nvswitch_links, peer.status.hardware.nvswitch_links)
            return f"NV{nvlinks}" if nvlinks else _PCIE.get(link.pcie, "?")
    return "X" if gpu is peer else "?"
