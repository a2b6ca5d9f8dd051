"""Which of a GPU's conditions are verdicts and call for action: what repair and `describe` agree on."""

from deviceapi.internal.repairs import HOLD
from deviceapi.internal.vocabulary import CDI_READY, NVML_READY, READY, decides_readiness, is_cordon
from deviceapi.v1alpha1 import Condition, Gpu

RESET_ACTION = "COMPONENT_RESET"
REBOOT_ACTIONS = ("RESTART_BM", "RESTART_VM")
NO_ACTION = ("", "NONE")


def calls_for_action(condition: Condition, gpu: Gpu) -> bool:
    """One that decides readiness does while it is False. Any other is a warning, and does while it is True."""
    alarming = "False" if decides_readiness(condition.type, gpu.status.readiness_gates) else "True"
    return condition.status == alarming and condition.recommended_action not in NO_ACTION


def failing_monitors(gpu: Gpu) -> list[Condition]:
    """A cordon is no verdict, nor is a repair's hold."""
    return [
        each
        for each in gpu.status.conditions
        if each.status == "False"
        and decides_readiness(each.type, gpu.status.readiness_gates)
        and not (each.type in (READY, NVML_READY, CDI_READY, HOLD) or is_cordon(each.type))
    ]
