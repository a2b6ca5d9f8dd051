"""Parses the device configs in a claim, whose format is that of NVIDIA's driver.

The chart's admission policy, in templates/dra-claims.yaml, refuses the same things before a pod is bound.
"""

from typing import Any, NamedTuple, Self

import msgspec

from deviceapi.errors import FailedPrecondition, Invalid
from deviceapi.internal.runtime.text import quote
from deviceapi_server.driver.interface import TIME_SLICE_INTERVALS
from deviceapi_server.node.model.claims import DRIVER

_VERSION = "resource.nvidia.com/v1beta1"
# We have no VFIO devices, but a claim may carry a config for those of nodes that run NVIDIA's driver.
_DEVICE_TYPES = {"GpuConfig": "gpu", "MigDeviceConfig": "mig", "VfioDeviceConfig": "vfio"}


class _TimeSlicing(msgspec.Struct, forbid_unknown_fields=True):
    interval: str | None = None


class _Sharing(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    strategy: str
    time_slicing_config: _TimeSlicing | None = None
    mps_config: Any = None


class DeviceConfig(NamedTuple):
    """One config for our driver."""

    kind: str
    sharing: object

    @classmethod
    def parse(cls, parameters: object) -> Self:
        if not isinstance(parameters, dict) or parameters.get("apiVersion") != _VERSION:
            raise Invalid(f"a config for {DRIVER} must have the apiVersion {_VERSION}")
        kind = str(parameters.get("kind"))
        if kind not in _DEVICE_TYPES:
            raise Invalid(f"the config {quote(kind)} is not supported; there are GpuConfig and MigDeviceConfig")
        if kind != "VfioDeviceConfig" and (unknown := parameters.keys() - {"apiVersion", "kind", "sharing"}):
            raise Invalid(f"the {kind} has the unknown field {quote(min(unknown))}")
        return cls(kind, parameters.get("sharing"))

    @property
    def device_type(self) -> str:
        return _DEVICE_TYPES[self.kind]

    def time_slice_interval(self) -> str:
        """Returns the interval, or an empty string for the default. Raises an error for any other way of sharing."""
        try:
            sharing = msgspec.convert(self.sharing, _Sharing | None)
        except msgspec.ValidationError as error:
            raise Invalid(f"the {self.kind}'s sharing cannot be read: {error}") from None
        if sharing is None:
            return ""
        if sharing.strategy != "TimeSlicing":
            raise FailedPrecondition(f"sharing {quote(sharing.strategy)} is not supported; use TimeSlicing")
        if sharing.time_slicing_config is None:
            return ""
        if self.device_type == "mig":
            raise Invalid("a MigDeviceConfig has no timeSlicingConfig, since only a whole GPU has an interval")
        interval: str | None = sharing.time_slicing_config.interval
        if interval not in (None, *TIME_SLICE_INTERVALS):
            raise Invalid(f"the interval {quote(interval)} is not one of {', '.join(TIME_SLICE_INTERVALS)}")
        return interval if interval and interval != "Default" else ""
