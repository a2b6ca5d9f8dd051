"""Decides whether an NVSwitch's fatal error is one GPU's fault or the whole node's."""

import asyncio
from collections.abc import Iterator
from datetime import UTC, datetime

from deviceapi.clock import Clock
from deviceapi.wire.device_v1alpha1 import Fault
from deviceapi_server.driver.kernel_log import Kind, Report
from deviceapi_server.node.health import sxids
from deviceapi_server.node.model import logged_errors
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.system.parts import Part, Statistic
from deviceapi_server.system.triggers import Timer

UNDECIDED_SECONDS = 5.0
"""How long after a link's error the GPU at its other end may take to report its own."""


class SwitchErrors(Part):
    """Gives a link's error to the GPU that failed with it, and any other fatal SXid to the node.

    A switch may notice first. So a link's error that no GPU explains is at first an undecided fault of the node, which
    keeps new pods away and spares the running ones.
    """

    def __init__(self, node: str, inventory: Inventory, clock: Clock) -> None:
        self._node = node
        self._counts_by_fatality = {False: 0, True: 0}
        self._inventory = inventory
        self._timer = Timer(self._decide, clock)

    async def run(self) -> None:
        try:
            self.look_for_owners()  # The server may have stopped while one was undecided.
            await asyncio.Future()
        finally:
            self._timer.cancel()

    def statistics(self) -> Iterator[Statistic]:
        """A switch and a code are known only from their first SXid, so only these totals can start at zero."""
        yield Statistic(
            "nvswitch_any_sxid",
            "SXids of any switch and code since the server started",
            ("node", "fatal"),
            {(self._node, str(is_fatal).lower()): count for is_fatal, count in self._counts_by_fatality.items()},
            is_counter=True,
        )

    def take(self, report: Report, time: datetime, logged_at: float) -> None:
        is_fatal = sxids.is_fatal(report)
        self._counts_by_fatality[is_fatal] += 1
        is_of_one_link = is_fatal and sxids.is_of_one_link(report)
        gpus = self._inventory.records.values() if is_of_one_link else ()
        # A reset takes the GPU's links down.
        owners = [gpu for gpu in gpus if gpu.releases or logged_errors.failed(gpu, time)]
        for gpu in owners:
            self._inventory.record_logged_error(logged_errors.after_link_error(gpu, report, time, logged_at))
        node = self._inventory.node_record.after_sxid(report.address, report.code, report.line, time, is_fatal=is_fatal)
        if is_fatal and not owners:
            node = node.with_switch_fault(report.address, report.code, time, is_undecided=is_of_one_link)
        self._inventory.set_node_record(node)

    def look_for_owners(self) -> None:
        """Takes each undecided fault that a GPU has since explained back from the node."""
        for fault in self._inventory.node_record.undecided_faults:
            time = fault.time.ToDatetime(UTC)
            gpus = list(self._inventory.records.values())
            owners = [gpu for gpu in gpus if logged_errors.failed(gpu, time)]
            for gpu in owners:
                self._inventory.record_logged_error(logged_errors.after_link_error(gpu, _report_of(fault), time, 0))
            # A stored fault may belong to a GPU that has been reset since.
            if owners or any(logged_errors.had_fatal_xid(gpu, time) for gpu in gpus):
                self._inventory.withdraw_node_fault(fault)
            else:
                self._timer.start(UNDECIDED_SECONDS)

    def _decide(self) -> None:
        self.look_for_owners()
        self._timer.cancel()
        for fault in self._inventory.node_record.undecided_faults:
            self._inventory.confirm_node_fault(fault)


def _report_of(fault: Fault) -> Report:
    slot, _, function = fault.pci_address.rpartition(".")
    return Report(slot, fault.xid, fault.message, Kind.SXID, function)
