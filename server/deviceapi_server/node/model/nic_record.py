"""What the server knows of one network port, and how a poll or a line of the kernel's log changes that."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from deviceapi.internal.vocabulary import NIC_MISSING, READY
from deviceapi.wire.device_v1alpha1 import Condition, Nic, NicHistory, NicProblem
from deviceapi_server.config.checks import FAIL, OFF, CheckRules
from deviceapi_server.driver.kernel_log import Kind, Report
from deviceapi_server.driver.rdma.interface import ACTIVE, Port, name_of
from deviceapi_server.node.health.checks import Moment, next_state
from deviceapi_server.node.health.nic_checks import (
    BELOW_SIBLINGS,
    FIRMWARE,
    FLAP_SECONDS,
    FLAPS,
    HOT,
    HOT_SECONDS,
    INACTIVE,
    NIC_CHECKS,
    UNREADABLE,
    VANISHED,
    Evidence,
    NicCheck,
)
from deviceapi_server.node.health.nic_counters import CounterHistory

FABRIC = "Fabric"
_HIDDEN = "Hidden"
_HEAT_LINE_KEPT_SECONDS = 60.0
_DOUBTS = (VANISHED.name, INACTIVE.name, UNREADABLE.name)


class NicRecord:
    """A port's `Nic`, which may be ahead of the store, and what is known of the port only in memory."""

    def __init__(self, nic: Nic, boot_id: str) -> None:
        self.nic = nic
        self.counters = CounterHistory()
        self.read_error = ""
        self.is_hidden = False
        self.is_from_an_earlier_boot = nic.status.history.boot_id not in ("", boot_id)
        """It stays set until the port is seen in this boot."""
        self._is_coming_up = False
        if nic.status.history.boot_id != boot_id:
            self._begin_boot(boot_id)

    @classmethod
    def of(cls, port: Port, boot_id: str) -> "NicRecord":
        nic = Nic()
        nic.metadata.name = name_of(port.pci_address, port.number)
        nic.spec.pci_address = port.pci_address
        nic.spec.port = port.number
        return cls(nic, boot_id)

    def _begin_boot(self, boot_id: str) -> None:
        status = self.nic.status
        earlier = copy.copy(status.history)
        status.history.CopyFrom(
            NicHistory(
                boot_id=boot_id,
                has_been_up=earlier.has_been_up,
                best_rate_gbps=earlier.best_rate_gbps,
                best_pcie_width=earlier.best_pcie_width,
                accepted=earlier.accepted,
                is_fabric=earlier.is_fabric,
            )
        )
        status.state = ""

    @property
    def title(self) -> str:
        port = f" port {self.nic.spec.port}" if self.nic.spec.port != 1 else ""
        return f"{self.nic.status.device}{port} ({self.nic.spec.pci_address})"

    @property
    def trouble(self) -> str:
        """Its first problem. A port that is not known to work counts even while its check waits out the delay."""
        status = self.nic.status
        if status.problems:
            return status.problems[0].message
        waiting = (state for state in status.history.checks if state.name in _DOUBTS)
        return next((f"{self.title} {state.message}" for state in waiting), "")

    @property
    def is_quiet(self) -> bool:
        """Whether the passing of time can change nothing."""
        history = self.nic.status.history
        return self.counters.is_quiet and not (history.checks or history.down_times or history.heat_line)

    def is_like(self, port: Port) -> bool:
        """Whether the port could be this one at another address."""
        status = self.nic.status
        is_same_sort = (status.model, status.link_layer) == (port.model, port.link_layer)
        return is_same_sort and self.nic.spec.port == port.number and status.history.has_been_up

    def take_port(self, port: Port, near_gpus: Sequence[str], now: float) -> None:
        if port.error:
            self.nic.status.device = port.device
            self.take_no_answer(port.error)
            return
        status = self.nic.status
        if status.model not in ("", port.model):  # Another card has taken the slot.
            status.history.CopyFrom(NicHistory(boot_id=status.history.boot_id))
        self._take_state(port.state, now)
        status.device = port.device
        status.model = port.model
        status.link_layer = port.link_layer
        status.physical_state = port.physical_state
        status.rate_gbps = port.rate_gbps
        status.pcie_width = port.pcie_width
        status.near_gpus[:] = near_gpus
        if port.numa_node is not None:
            status.numa_node = port.numa_node
        history = status.history
        history.best_rate_gbps = max(history.best_rate_gbps, port.rate_gbps)
        history.best_pcie_width = max(history.best_pcie_width, port.pcie_width)
        self.is_from_an_earlier_boot = False
        if port.has_failing_counters:
            self.counters.forget_baseline()
        elif port.counters is not None:
            self._note_downs(self.counters.note_counters(port.counters, now, is_active=port.state == ACTIVE), now)

    def take_no_answer(self, error: str) -> None:
        self._show_no_link("")
        self.read_error = error

    def take_absence(self, now: float, *, is_given_away: bool) -> None:
        if not is_given_away:
            self._take_state(NIC_MISSING, now)
        self._show_no_link("" if is_given_away else NIC_MISSING)
        self.is_hidden = is_given_away

    def take_line(self, report: Report, time: float) -> None:
        """A failing card repeats its lines, and only the first is kept, so that they cost few writes."""
        history = self.nic.status.history
        if report.kind is Kind.NIC_RECOVERED:
            history.firmware_line = ""
        elif report.kind is Kind.NIC_DEAD:
            history.firmware_line = history.firmware_line or report.line
        elif not history.heat_line or time > history.heat_time + _HEAT_LINE_KEPT_SECONDS:
            history.heat_line = history.heat_line or report.line
            history.heat_time = time

    def accept(self) -> None:
        """Forgets all that the port has been, so that what it is now is normal."""
        status = self.nic.status
        is_active = status.state == ACTIVE
        status.history.CopyFrom(
            NicHistory(
                boot_id=status.history.boot_id,
                has_been_up=is_active,
                has_been_up_since_boot=is_active,
                best_rate_gbps=status.rate_gbps,
                best_pcie_width=status.pcie_width,
                accepted=True,
                is_fabric=status.history.is_fabric,
            )
        )
        self.counters = CounterHistory()

    def judge(self, below_siblings: str, rules: CheckRules, now: Moment, *, serves_gpus: bool) -> None:
        """Runs the checks, and puts their outcome into the status."""
        status = self.nic.status
        self._forget_old_events(now.monotonic)
        seen = Evidence(self.read_error, self.counters.rising(now.monotonic), below_siblings)
        earlier = {state.name: copy.copy(state) for state in status.history.checks}
        status.history.ClearField("checks")
        status.ClearField("problems")
        for check in self._checks():
            rule = rules.of(check.name, may_fail_by_default=False)
            if self._is_coming_up:  # A link takes a while to come up after a boot, and then need not prove itself.
                rule = replace(rule, clear_after_seconds=0)
            state = next_state(check.name, earlier.get(check.name), check.judge(status, seen), rule, now)
            if state and rule.action != OFF:
                status.history.checks.append(state)
                if state.raised:
                    takes_gpus_out = rule.action == FAIL and serves_gpus
                    message = f"{self.title} {state.message}"
                    status.problems.append(
                        NicProblem(reason=check.reason, message=message, takes_gpus_out=takes_gpus_out)
                    )
        self._is_coming_up = False
        status.role = self._role()
        status.ClearField("conditions")
        if status.role == FABRIC:
            status.conditions.append(self._ready())

    def _checks(self) -> Sequence[NicCheck]:
        history = self.nic.status.history
        if self.is_hidden:  # A card whose firmware dies loses its RDMA device, and so can look as if a pod had it.
            return (FIRMWARE, HOT) if history.is_fabric else ()
        if not self.nic.status.model:
            return (UNREADABLE,)
        if not history.has_been_up:
            return (INACTIVE, BELOW_SIBLINGS) if history.is_fabric and not history.accepted else ()
        return NIC_CHECKS if history.is_fabric else ()

    def _role(self) -> str:
        status = self.nic.status
        if self.is_hidden:
            return FABRIC if status.problems else _HIDDEN
        if not status.model:  # It has never been read, so it may be anything.
            return FABRIC
        if not status.history.is_fabric:
            return "Management"
        return FABRIC if status.history.has_been_up or status.problems else "Unused"

    def _ready(self) -> Condition:
        status = self.nic.status
        if problems := [problem for problem in status.problems if problem.reason != UNREADABLE.reason]:
            message = "; ".join(problem.message for problem in problems)
            return Condition(type=READY, status="False", reason=problems[0].reason, message=message)
        if status.state == ACTIVE:
            return Condition(type=READY, status="True", reason=ACTIVE)
        if self.read_error:
            message = f"{self.title} cannot be read: {self.read_error}"
            return Condition(type=READY, status="Unknown", reason=UNREADABLE.reason, message=message)
        message = f"{self.title} is in the state {status.state}"
        return Condition(type=READY, status="Unknown", reason="NotActive", message=message)

    def _take_state(self, state: str, now: float) -> None:
        status = self.nic.status
        is_active = state == ACTIVE
        went_down = status.state == ACTIVE and not is_active
        self.counters.note_state(is_active=is_active, went_down=went_down)
        self._note_downs(int(went_down), now)
        self._is_coming_up = is_active and not status.history.has_been_up_since_boot
        status.history.has_been_up |= is_active
        status.history.has_been_up_since_boot |= is_active
        status.state = state
        self.read_error = ""
        self.is_hidden = False

    def _show_no_link(self, state: str) -> None:
        status = self.nic.status
        status.state = state
        status.physical_state = ""
        status.rate_gbps = 0
        status.pcie_width = 0
        self.counters.forget_baseline()

    def _note_downs(self, count: int, now: float) -> None:
        times = self.nic.status.history.down_times
        times[:] = [*times, *[now] * min(count, FLAPS)][-FLAPS:]

    def _forget_old_events(self, now: float) -> None:
        history = self.nic.status.history
        history.down_times[:] = [time for time in history.down_times if now - time < FLAP_SECONDS]
        if now - history.heat_time >= HOT_SECONDS:
            history.heat_line = ""
            history.heat_time = 0
