"""Brings the objects that an earlier release stored up to date, as the database is read.

Each step only fills in fields or renames a condition. So the file keeps its format, and survives a rollback.
"""

from datetime import UTC
from typing import Any

from deviceapi.clock import Clock
from deviceapi.health import Source, gpu_findings
from deviceapi.internal.vocabulary import BURN_IN_READY, OUR_PREFIX, RECOVERY_XID, SERVER_CONDITIONS, SERVER_WRITER
from deviceapi.wire.device_v1alpha1 import AuxiliaryDevice, Gpu, GpuNode, GpuNodeStatus, GpuStatus
from deviceapi_server.api import conditions
from deviceapi_server.driver.kernel_log import parse_report
from deviceapi_server.node.health import sxids, xids
from deviceapi_server.node.health.checks import CHECK_REASONS
from deviceapi_server.node.model.node_record import NodeRecord

UNKNOWN_WRITER = "unknown"


def migrate(obj: Any, clock: Clock) -> None:
    """Edits a stored object of any kind in place. It leaves one that is up to date as it is."""
    if isinstance(obj, Gpu) and obj.status.discovered:
        _classify_faults(obj.status)
        _keep_the_clients_action_apart(obj.status)
        _give_releases_monotonic_deadlines(obj.status, clock)
        _name_the_writers(obj.status)
        _rename_a_failed_burn_in(obj.status)
    elif isinstance(obj, AuxiliaryDevice):
        _name_the_writers(obj.status)
    elif isinstance(obj, GpuNode) and not obj.status.boot_id:
        _make_faults_of_fatal_sxids(obj.status)


def _classify_faults(status: GpuStatus) -> None:
    drains = [fault for fault in status.faults if fault.message.endswith(xids.DRAIN_THEN_RESET.description)]
    for fault in status.faults:
        if not fault.source:
            fault.spares_running_pods = fault in drains or bool(drains and fault.xid == RECOVERY_XID)
            fault.source = Source.CHECK if fault.reason in CHECK_REASONS else Source.DRIVER


def _keep_the_clients_action_apart(status: GpuStatus) -> None:
    """The first release kept a client's action in `recommended_action` alone, and only while there was no fault."""
    is_explained = any(finding.action == status.recommended_action for finding in gpu_findings(status))
    if not (status.faults or status.client_action or is_explained):
        status.client_action = status.recommended_action


def _give_releases_monotonic_deadlines(status: GpuStatus, clock: Clock) -> None:
    for release in status.releases:
        if not (release.monotonic_deadline or release.ended):
            seconds_left = (release.deadline.ToDatetime(UTC) - clock.now()).total_seconds()
            release.monotonic_deadline = clock.monotonic() + seconds_left


def _name_the_writers(status: Any) -> None:
    for condition in status.conditions:
        if not condition.writer:
            condition.writer = SERVER_WRITER if condition.type in SERVER_CONDITIONS else UNKNOWN_WRITER


def _rename_a_failed_burn_in(status: GpuStatus) -> None:
    """Version 0.2.0 kept repair's verdict in a second condition. A failure wins over a gate that was open."""
    if failure := conditions.find(status.conditions, OUR_PREFIX + BURN_IN_READY):
        conditions.remove(status.conditions, BURN_IN_READY)
        failure.type = BURN_IN_READY


def _make_faults_of_fatal_sxids(status: GpuNodeStatus) -> None:
    status.boot_id = status.kernel_log.boot_id
    node = NodeRecord.from_stored(status, status.boot_id)
    for sxid in status.sxids:
        if sxid.fatal:
            # A GPU's Xids may explain a link's error, and the server looks for those as it starts.
            report = parse_report(sxid.line)
            is_of_one_link = report is not None and sxids.is_of_one_link(report)
            node = node.with_switch_fault(
                sxid.pci_address, sxid.code, sxid.time.ToDatetime(UTC), is_undecided=is_of_one_link
            )
    status.faults.extend(node.faults)
