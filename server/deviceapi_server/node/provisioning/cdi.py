"""Writes the CDI specs for what is allocatable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.edits import DeviceNode, Edits
from deviceapi_server.driver.files.interface import CONTROL_NODES, NVIDIACTL, UVM, IncompleteSpec, NodeFiles
from deviceapi_server.driver.files.specs import SpecNotWritten, write_spec
from deviceapi_server.node.model.allocatable import SPEC_INCOMPLETE, Allocatable
from deviceapi_server.node.model.devices import Device, KnownGpu, is_given_whole, mig_devices, whole_device

# This stops NVIDIA's runtime from also acting on the image's own value of the variable, which is often "all".
NO_LEGACY_INJECTION = Edits(env=["NVIDIA_VISIBLE_DEVICES=void"])


class _GpuSpec(NamedTuple):
    """What went into the GPUs' CDI spec: each device's edits by UUID, and the edits common to all."""

    problems: dict[str, str]
    """Why each omitted GPU was left out, by UUID."""
    devices: dict[str, Edits]
    common: Edits


def write_specs(allocatable: Allocatable, files: NodeFiles) -> Allocatable:
    """Writes the CDI specs, and returns `allocatable` updated with whatever could not be written.

    The plugin never hands out the CDI name of such a device. The spec of a disabled feature is left on disk, because a
    running pod's container may still restart with it.
    """
    hook_program = files.hook_program()
    auxiliaries = dict(allocatable.auxiliaries)
    settings = replace(allocatable.settings, cdi_hook_path=hook_program.path)
    for name in settings.enabled_auxiliaries:
        auxiliary = auxiliaries[name]
        try:
            write_spec(settings, name, {} if auxiliary.problem else {"all": auxiliary.edits}, NO_LEGACY_INJECTION)
        except IncompleteSpec as error:
            auxiliaries[name] = replace(auxiliary, reason=SPEC_INCOMPLETE, problem=str(error))
    present = [gpu for gpu in allocatable.gpus or () if gpu.is_present]
    try:
        if settings.dra and hook_program.problem:  # A pod would be bound to its device, and never start.
            raise IncompleteSpec(hook_program.problem)
        if settings.imex_channels:
            channels = {channel: Edits(nodes=[node]) for channel, node in allocatable.imex_channels.items()}
            write_spec(settings, "imex-channel", channels, Edits())
        spec = _write_gpu_spec(settings, files, present) if present else _GpuSpec({}, {}, Edits())
    except IncompleteSpec as error:
        spec = _GpuSpec({gpu.uuid: str(error) for gpu in present}, {}, Edits())
    written = replace(allocatable, auxiliaries=auxiliaries, hook_program=hook_program)
    return replace(written, cdi_problems=spec.problems, device_edits=spec.devices, common_edits=spec.common)


def has_every_spec(allocatable: Allocatable) -> bool:
    unwritten = any(auxiliary.reason == SPEC_INCOMPLETE for auxiliary in allocatable.auxiliaries.values())
    return not (allocatable.cdi_problems or unwritten)


def _write_gpu_spec(settings: Settings, files: NodeFiles, gpus: Sequence[KnownGpu]) -> _GpuSpec:
    """Writes the GPUs' spec. Raises IncompleteSpec if something that every GPU needs is missing."""
    _require(files, NVIDIACTL)
    _require(files, UVM, "nvidia-modprobe -u -c=0")  # CUDA needs this node, although nvidia-smi does not.
    common = Edits(nodes=files.device_nodes(*CONTROL_NODES)) + files.driver_edits(gpus[0].hardware.driver_version)
    devices: dict[str, Edits] = {}
    by_uuid: dict[str, Edits] = {}
    owners: dict[str, str] = {}
    annotations = {}
    problems = {}
    for gpu in gpus:
        named = mig_devices(gpu)
        whole = whole_device(gpu)
        # A container cannot use a whole GPU that is in MIG mode, so list it only if the MIG strategy offers it whole.
        if is_given_whole(gpu, settings.mig_offering):
            named.append(whole)
        try:
            devices |= {device.name(settings.device_id_strategy): _device_edits(files, gpu, device) for device in named}
        except IncompleteSpec as error:
            problems[gpu.uuid] = str(error)
            continue
        by_uuid |= {device.uuid: devices[device.name(settings.device_id_strategy)] for device in named}
        owners |= {device.name(settings.device_id_strategy): gpu.uuid for device in named}
        if "enable-coherent-annotations" in settings.cdi_feature_flags and whole in named:
            coherent = str(gpu.hardware.coherent).lower()
            annotations[whole.name(settings.device_id_strategy)] = {"gpu.nvidia.com/coherent": coherent}
    try:
        write_spec(settings, "gpu", devices, common + NO_LEGACY_INJECTION, annotations)
    except SpecNotWritten as error:
        problems |= {uuid: str(error) for name, uuid in owners.items() if name not in error.covered}
    return _GpuSpec(problems, by_uuid, common + NO_LEGACY_INJECTION)


def _device_edits(files: NodeFiles, gpu: KnownGpu, device: Device) -> Edits:
    # A MIG device needs the nodes of its GPU, its GPU instance and its compute instance.
    if device.mig_profile and len(device.nodes) < 3:
        raise IncompleteSpec(f"/proc/driver/nvidia-caps/mig-minors does not list {device.uuid}")
    edits = Edits(nodes=[_require(files, path) for path in device.nodes])
    has_graphics = not device.mig_profile or "+gfx" in device.mig_profile
    return edits + files.display_edits(gpu.hardware.pci_address) if has_graphics else edits


def _require(files: NodeFiles, path: str, command: str = "nvidia-smi") -> DeviceNode:
    found = files.device_nodes(path)
    if not found:
        raise IncompleteSpec(f"there is no {path} yet; running {command} on the host creates it")
    return found[0]
