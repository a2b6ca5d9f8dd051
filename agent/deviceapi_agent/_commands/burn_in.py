"""A burn-in, which is a command that loads an idle GPU and so proves it good or bad."""

from dataclasses import dataclass

from deviceapi.health import Action, Severity, findings
from deviceapi.internal.vocabulary import (
    BURN_IN_READY,
    DRIVER_HUNG,
    DRIVER_RELEASED,
    DRIVER_SLOW,
    DRIVER_UNAVAILABLE,
)
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_agent._commands.driver_root import DriverRoot
from deviceapi_agent._commands.runner import CommandRunner, Outcome

_DRIVER_IS_AWAY = (DRIVER_HUNG, DRIVER_RELEASED, DRIVER_SLOW, DRIVER_UNAVAILABLE)


@dataclass(frozen=True)
class BurnIn:
    """Starts the burn-in command. The caller keeps new pods off the GPU meanwhile."""

    runner: CommandRunner
    command: str
    driver_root: DriverRoot
    timeout: float

    def start(self, command_id: str, gpu: Gpu) -> None:
        self.runner.start(command_id, self.driver_root.mounted_for(self.command), gpu, self.timeout)


def why_not_testable(gpu: Gpu) -> str:
    """Returns why a burn-in now would fail through no fault of the GPU or disturb a pod, or else an empty string."""
    for finding in findings(gpu):
        if finding.severity is Severity.UNKNOWN and finding.reason in _DRIVER_IS_AWAY:
            return finding.message
    return "a pod may hold the GPU" if may_be_held(gpu) else ""


def may_be_held(gpu: Gpu) -> bool:
    return bool(gpu.status.allocations) or not gpu.status.allocations_known


def failure_condition(outcome: Outcome) -> Condition:
    """Returns the condition that keeps a GPU out of service after a burn-in that did not succeed."""
    how = "keeps being killed" if outcome.code is None else outcome.describe()
    return Condition(
        type=BURN_IN_READY,
        status="False",
        reason="BurnInFailed",
        message=f"its burn-in {how}",
        recommended_action=Action.CONTACT_SUPPORT,
    )
