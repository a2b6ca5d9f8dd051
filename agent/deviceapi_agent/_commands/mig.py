"""A GPU's MIG layout, and the command that makes it again after a reset or a reboot has destroyed it."""

import re
import shlex
from collections import Counter, defaultdict
from typing import Annotated, Self

import msgspec

from deviceapi.v1alpha1 import Gpu, MigDevice
from deviceapi_agent._commands.driver_root import DriverRoot

_COMPUTE_SLICES = re.compile(r"\A\d+c\.")
# The driver chooses the GPU instance's id, and nvidia-smi prints "Successfully created GPU instance ID  2 on GPU ...".
_FUNCTIONS = """
create_whole() { smi mig -cgi "$1" -C; }
create_divided() {
  created=$(smi mig -cgi "$1") || { echo "$created"; return 1; }
  set -- "$2" ${created#*instance ID}
  smi mig -gi "$2" -cci "$1"
}
"""


class GpuInstance(msgspec.Struct, frozen=True):
    """One part of a split GPU."""

    profile: str
    """As `nvidia-smi mig -cgi` takes it: an id and a placement, such as 19:2, or else a name."""
    devices: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    """The profiles of its compute instances, such as 1g.5gb or 1c.3g.20gb."""


class MigLayout(msgspec.Struct, frozen=True, omit_defaults=True):
    """A GPU's MIG mode and instances, as they were in one boot."""

    boot_id: str
    is_enabled: bool = False
    instances: tuple[GpuInstance, ...] = ()

    @classmethod
    def of(cls, gpu: Gpu) -> Self:
        hardware = gpu.status.hardware
        by_instance = defaultdict(list)
        # Where the placements are unknown, the instances may fit only if the largest is made first.
        for device in sorted(hardware.mig_devices, key=lambda device: -device.memory_bytes):
            by_instance[device.gpu_instance_id].append(device)
        instances = (
            GpuInstance(_instance_profile(devices[0]), tuple(device.profile for device in devices))
            for devices in by_instance.values()
        )
        return cls(gpu.status.boot_id, hardware.mig_enabled, tuple(instances))

    def offers_the_same_as(self, other: "MigLayout") -> bool:
        """Placements and UUIDs do not count. Pods cannot ask for them, and the MIG manager chooses its own."""
        return self.is_enabled == other.is_enabled and self._shapes() == other._shapes()  # noqa: SLF001

    def describe(self) -> str:
        if not self.is_enabled:
            return "MIG off"
        counts = Counter(profile for instance in self.instances for profile in instance.devices)
        return ", ".join(f"{count} x {profile}" for profile, count in counts.items()) or "MIG on with no devices"

    def _shapes(self) -> list[list[str]]:
        return sorted(sorted(instance.devices) for instance in self.instances)


def _instance_profile(device: MigDevice) -> str:
    if device.profile_id is None or device.placement_start is None:
        return _COMPUTE_SLICES.sub("", device.profile)
    return f"{device.profile_id}:{device.placement_start}"


def layout_command(driver_root: DriverRoot, layout: MigLayout, *, is_mig_enabled: bool) -> str:
    """Returns the shell command that gives this layout to $GPU_UUID, which must have no instances yet."""
    steps = [] if is_mig_enabled else ["smi -mig 1"]
    for instance in layout.instances:
        if _COMPUTE_SLICES.match(instance.devices[0]):
            steps.append(shlex.join(["create_divided", instance.profile, ",".join(instance.devices)]))
        else:
            steps.append(shlex.join(["create_whole", instance.profile]))
    return driver_root.mounted_for(driver_root.smi_function() + _FUNCTIONS + " && ".join(steps))
