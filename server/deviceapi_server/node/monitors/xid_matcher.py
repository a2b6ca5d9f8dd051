"""Matches NVML's Xid events with the kernel log's lines about them, and records each Xid once."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from deviceapi.clock import Clock
from deviceapi.internal.vocabulary import RECOVERY_XID
from deviceapi_server.driver.interface import Xid
from deviceapi_server.driver.kernel_log import NVLINK_XIDS
from deviceapi_server.node.health.xids import XidPolicy
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.monitors.xid_tally import XidTally, identity_of
from deviceapi_server.system.triggers import Trigger

_MATCH_SECONDS = 0.75
"""How long an event waits for its line, or a line for its event."""
_EVENT_POLL_SECONDS = 0.005


class XidMatcher:
    """Receives Xids from both sources. Only an event names the MIG instance, and only a line says what is fatal."""

    def __init__(
        self,
        inventory: Inventory,
        policy: XidPolicy,
        clock: Clock,
        *,
        probe_trigger: Trigger,
        is_nvml_listening: Callable[[], bool],
    ) -> None:
        self.policy = policy
        self.log_trigger = Trigger()
        """It is fired when the kernel's log should be read at once."""
        self.is_log_open = False
        self.has_new_event = False
        """Whether NVML has told of an Xid since the log's reader last began to read."""
        self._inventory = inventory
        self._probe_trigger = probe_trigger
        self._is_nvml_listening = is_nvml_listening
        self._tally = XidTally(clock)
        self._awaiting_lines: list[Xid] = []
        self._awaiting_discovery: deque[Xid] = deque(maxlen=1000)

    def receive_event(self, xid: Xid) -> None:
        self.has_new_event = True
        self.log_trigger.fire()
        if self.is_log_open and xid.code in NVLINK_XIDS and self._is_new(xid):
            self._awaiting_lines.append(xid)  # Only its line says whether it is fatal.
            asyncio.get_running_loop().call_later(_MATCH_SECONDS, self._stop_awaiting, lambda event: event is xid)
        else:
            self._record(xid)

    async def receive_line(self, line: Xid, *, may_be_of_a_mig_device: bool) -> None:
        self._record(await self._with_mig_instance(line) if may_be_of_a_mig_device else line)

    def retry_after_discovery(self) -> None:
        """Records the Xids that arrived before their GPU had been discovered."""
        for _ in range(len(self._awaiting_discovery)):
            self._record(self._awaiting_discovery.popleft())

    def _stop_awaiting(self, matches: Callable[[Xid], bool]) -> None:
        if xid := next(filter(matches, self._awaiting_lines), None):
            self._awaiting_lines.remove(xid)
            self._record(xid)

    async def _with_mig_instance(self, line: Xid) -> Xid:
        """The open kernel modules name no MIG instance in a line. NVML's event does, and may be a moment behind."""
        deadline = time.monotonic() + _MATCH_SECONDS
        while True:
            if named := self._tally.with_instance(line):
                return named
            for event in self._awaiting_lines:
                if event.uuid == line.uuid and event.code == line.code:
                    return line._replace(
                        gpu_instance_id=event.gpu_instance_id, compute_instance_id=event.compute_instance_id
                    )
            event_may_come = self._is_nvml_listening() and not (line.seconds_ago or self._tally.is_only_logged(line))
            if not event_may_come or time.monotonic() > deadline:
                return line
            await asyncio.sleep(_EVENT_POLL_SECONDS)

    def _record(self, xid: Xid) -> None:
        if not self._inventory.is_known or xid.uuid not in self._inventory.records:
            self._awaiting_discovery.append(xid)
            return
        expects_line = self.is_log_open and not xid.line
        is_new_fault = self._inventory.record_xid(xid, self.policy, is_new=self._is_new(xid), expects_line=expects_line)
        if is_new_fault or xid.code == RECOVERY_XID:
            self._probe_trigger.fire()  # The driver may now say what the GPU needs.
        self._tally.count(xid, has_its_fault=self._has_fault_of(xid))
        if xid.line:
            self._stop_awaiting(lambda event: identity_of(event) == identity_of(xid))

    def _is_new(self, xid: Xid) -> bool:
        return self._tally.is_new(xid, has_its_fault=self._has_fault_of(xid))

    def _has_fault_of(self, xid: Xid) -> bool:
        record = self._inventory.records.get(xid.uuid)
        return record is not None and any(fault.xid == xid.code for fault in record.faults)
