"""The snapshot of the node from which the device plugin and the DRA driver answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.devices import Device, KnownGpu


@dataclass(frozen=True)
class NodeView:
    """An immutable snapshot. Its `gpus` and `allocatable` are the same objects in the next, unless they changed."""

    gpus: tuple[KnownGpu, ...] | None = None
    """The GPUs by index, as the driver last described them. It is None until the driver has answered."""
    allocatable: Allocatable | None = None
    """It follows `gpus` as soon as the CDI specs do, and is None until the node's files have been read."""
    verdicts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Why each device is out of service, or an empty text, by its GPU's UUID and then by its own."""
    degraded: frozenset[str] = frozenset()
    """The GPUs that have a warning."""
    under_test: frozenset[str] = frozenset()
    """The GPUs that a burn-in has. They may still be offered, since it gives way to a pod."""
    withheld: Mapping[str, str] = field(default_factory=dict)
    """Why a healthy device cannot be given out under the present settings, by its UUID."""

    def why_out(self, device: Device) -> str:
        """Returns why the device must not be given to a container now, or an empty text if it may be."""
        if verdict := self.verdicts.get(device.gpu_uuid, {}).get(device.uuid, "it no longer exists"):
            return verdict
        if device.uuid in self.withheld:
            return self.withheld[device.uuid]
        # The CDI spec does not yet have a GPU that has just come back, or has just been split.
        return "" if self.allocatable and device.uuid in self.allocatable.present_uuids else "its layout has changed"
