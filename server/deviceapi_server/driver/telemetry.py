"""What a GPU measures beyond its `Readings`. Only dcgm-exporter's metrics need it, so it is not in the API."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field


class Measure(enum.Enum):
    """One quantity, named with its unit."""

    MEMORY_CELSIUS = enum.auto()
    ENERGY_MILLIJOULES = enum.auto()
    ENCODER_PERCENT = enum.auto()
    DECODER_PERCENT = enum.auto()
    NVLINK_KIB_PER_SECOND = enum.auto()
    IS_VGPU_LICENSED = enum.auto()
    FREE_BYTES = enum.auto()
    USED_BYTES = enum.auto()
    RESERVED_BYTES = enum.auto()
    # The rest come from GPU Performance Monitoring (GPM), which GPUs have from Hopper on.
    GRAPHICS_PERCENT = enum.auto()
    TENSOR_PERCENT = enum.auto()
    DRAM_PERCENT = enum.auto()
    PCIE_SENT_MIB_PER_SECOND = enum.auto()
    PCIE_RECEIVED_MIB_PER_SECOND = enum.auto()


Measurements = Mapping[Measure, float]
"""A measure that the GPU does not report is left out."""


@dataclass(frozen=True)
class Telemetry:
    """One GPU's measurements. A rate covers the time since an earlier call, so the first call gives none."""

    shared: Measurements = field(default_factory=dict)
    """Those of the board, which hold for each of its MIG instances too."""
    usage: Mapping[int | None, Measurements] = field(default_factory=dict)
    """Memory and GPM's measures, by the id of each GPU instance, or under None for a GPU that has no instances."""
