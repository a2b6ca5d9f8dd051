"""What the steps of a repair have in common: their collaborators, and their view of the node's other GPUs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.fleet.needs import Remedy
from deviceapi_agent._burn_in.tester import Tester
from deviceapi_agent._commands.driver_root import DriverRoot
from deviceapi_agent._commands.runner import CommandRunner
from deviceapi_agent._repair.limits.fleet import FleetLimits
from deviceapi_agent._repair.monitors.clearing import Monitors
from deviceapi_agent._repair.policy import Policy

SLOW_POLL_SECONDS = 60.0
"""How often a step looks again at a wait that may take hours."""


@dataclass(frozen=True)
class StepContext:
    """The collaborators that every step is given."""

    cluster: Cluster
    limits: FleetLimits
    runner: CommandRunner
    policy: Policy
    node: Callable[[], Document | None]
    """Returns the cached Node."""
    monitors: Monitors
    tester: Tester

    @property
    def driver_root(self) -> DriverRoot:
        return DriverRoot(self.policy.driver_root, self.policy.host_root)


class OtherRepairs(NamedTuple):
    """What the repairs of the node's other GPUs mean for this one."""

    why_busy: str = ""
    awaits_reboot: bool = False

    def why_not(self, remedy: Remedy) -> str:
        """Returns why this GPU's remedy must wait, or an empty string."""
        may_be_cut_short = self.awaits_reboot and remedy is Remedy.RESET
        return self.why_busy or ("the node may be rebooted at any moment" if may_be_cut_short else "")
