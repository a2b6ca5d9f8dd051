"""Tells from a Node's labels that the GPU Operator is about to unload the driver, or to change MIG."""

from collections.abc import Mapping

OUR_PAUSE = "paused-for-gpu-reset"
"""The value with which repair pauses the operator's monitors."""
# Which of these a Node has depends on the operator's version, and on whether it has a ClusterPolicy or a GPUCluster.
_LABELS = tuple(
    f"nvidia.com/gpu.deploy.{name}"
    for name in ("client", "operator-validator", "dra-validator", "dcgm-exporter-dra", "dcgm-dra", "dra-driver")
)


def pausing_label(labels: Mapping[str, str]) -> str:
    """Returns the label, as KEY=VALUE, that asks the driver's clients to let go of it, or else an empty string."""
    paused = (key for key in _LABELS if "paused-for-" in labels.get(key, "") and labels[key] != OUR_PAUSE)
    return next((f"{key}={labels[key]}" for key in paused), "")
