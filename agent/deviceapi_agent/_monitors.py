"""Tells a monitor's verdict on a GPU from its other conditions."""

from deviceapi.internal.repairs import HOLD
from deviceapi.internal.vocabulary import CDI_READY, NVML_READY, READY, decides_readiness, is_cordon
from deviceapi.v1alpha1 import Condition, Gpu


def failing_monitors(gpu: Gpu) -> list[Condition]:
    """A cordon is no verdict, nor is a repair's hold."""
    return [
        each
        for each in gpu.status.conditions
        if each.status == "False"
        and decides_readiness(each.type, gpu.status.readiness_gates)
        and not (each.type in (READY, NVML_READY, CDI_READY, HOLD) or is_cordon(each.type))
    ]
