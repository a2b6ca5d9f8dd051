"""The node, as whatever offers it to the kubelet or the cluster sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.devices import Device, KnownGpu


@dataclass(frozen=True)
class NodeView:
    """A snapshot. Its `gpus` and `allocatable` are the same objects in the next, unless they changed."""

    gpus: tuple[KnownGpu, ...] | None = None
    """By index, as the driver last described them. None until it has answered."""
    allocatable: Allocatable | None = None
    """Follows `gpus` as soon as the CDI specs do. None until the first look at the node's files."""
    verdicts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By the UUID of a GPU and then of its devices: why that is out of service, or an empty text."""
    degraded: frozenset[str] = frozenset()
    """The GPUs that have a warning."""
    withheld: Mapping[str, str] = field(default_factory=dict)
    """By a device's UUID: why it cannot be given under today's settings, although it is well."""

    def why_out(self, device: Device) -> str:
        """Why the device must not be given to a container now. Empty if it may be."""
        if verdict := self.verdicts.get(device.gpu_uuid, {}).get(device.uuid, "it no longer exists"):
            return verdict
        if device.uuid in self.withheld:
            return self.withheld[device.uuid]
        # Such as a GPU that has just come back, or has been split: the CDI spec does not have it.
        return "" if self.allocatable and device.uuid in self.allocatable.present_uuids else "its layout has changed"
