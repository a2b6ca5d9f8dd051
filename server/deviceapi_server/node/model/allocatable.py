"""What can be given to containers, as of one reading of the GPUs, the node's files and the settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.edits import DeviceNode, Edits
from deviceapi_server.driver.files.interface import CONTROL_NODES, HookProgram, NodeFiles
from deviceapi_server.node.model.assignments import Assignment, assign, is_excluded
from deviceapi_server.node.model.auxiliaries import Auxiliary, find_auxiliaries
from deviceapi_server.node.model.devices import Device, KnownGpu, devices_of

SPEC_INCOMPLETE = "SpecIncomplete"
"""The reason given for a device that its CDI spec lacks."""


@dataclass(frozen=True, kw_only=True)
class Allocatable:
    """A snapshot of the devices on offer. Once it is in the view, the CDI specs on disk agree with it."""

    settings: Settings
    """The settings that are in force, including those for sharing."""
    gpus: tuple[KnownGpu, ...] | None
    """The GPUs by index. It is None until the driver has answered."""
    auxiliaries: Mapping[str, Auxiliary]
    control_nodes: tuple[str, ...]
    imex_channels: Mapping[str, DeviceNode]
    competitor: Path | None
    """The socket of another plugin or driver for these GPUs. Meanwhile nothing is offered, and its specs stay."""
    cdi_problems: Mapping[str, str] = field(default_factory=dict)
    """Why the CDI spec lacks a GPU, by its UUID."""
    hook_program: HookProgram | None = None
    """The program that the CDI specs run, once they are written."""
    device_edits: Mapping[str, Edits] = field(default_factory=dict)
    """Each device's container edits in those specs, by its UUID."""
    common_edits: Edits = field(default_factory=Edits)
    device_spec_path: Callable[[str], str] = field(compare=False)

    @cached_property
    def devices(self) -> list[Device]:
        """Every device. Those of absent GPUs are included, since they still count in the node's capacity."""
        return devices_of(self.gpus or (), self.settings.mig_offering)

    @cached_property
    def assignments(self) -> list[Assignment]:
        """The resource of each device that the settings do not exclude."""
        return assign(self.gpus or (), self.settings)

    @cached_property
    def excluded(self) -> frozenset[str]:
        """The UUIDs of the GPUs that the settings exclude."""
        return frozenset(gpu.uuid for gpu in self.gpus or () if is_excluded(gpu, self.settings))

    @cached_property
    def present_uuids(self) -> frozenset[str]:
        """The UUIDs of the devices that a runtime could be handed."""
        present = {gpu.uuid for gpu in self.gpus or () if gpu.is_present}
        return frozenset(device.uuid for device in self.devices if device.gpu_uuid in present)

    @property
    def cdi_problem(self) -> str:
        problems = [*self.cdi_problems.values(), self.hook_program and self.hook_program.problem]
        return "; ".join(dict.fromkeys(filter(None, problems)))

    @property
    def is_ours_to_give(self) -> bool:
        """Whether there is anything to give, and no other plugin gives it."""
        return self.gpus is not None and bool(self.devices or self.settings.auxiliary_resources) and not self.competitor


def look_at_files(
    settings: Settings, files: NodeFiles, gpus: tuple[KnownGpu, ...] | None, competitor: Path | None
) -> Allocatable:
    """Reads the node's device files. It blocks, and writes nothing."""
    channels = {}
    for channel in settings.imex_channels:
        path = f"/dev/nvidia-caps-imex-channels/channel{channel}"
        if nodes := files.device_nodes(path):
            channels[channel] = nodes[0]
        elif files.has_own_node(path):
            channels[channel] = DeviceNode(path, files.device_spec_path(path))
    return Allocatable(
        settings=settings,
        gpus=gpus,
        auxiliaries=find_auxiliaries(files),
        control_nodes=tuple(filter(files.has_own_node, CONTROL_NODES)),
        imex_channels=channels,
        competitor=competitor,
        device_spec_path=files.device_spec_path,
    )
