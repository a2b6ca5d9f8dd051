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

# Keeps NVIDIA's runtime from also acting on the variable in the image, which often says "all".
NO_LEGACY_INJECTION = Edits(env=["NVIDIA_VISIBLE_DEVICES=void"])


class _GpuSpec(NamedTuple):
    problems: dict[str, str]
    """Why each GPU that it lacks is not in it."""
    devices: dict[str, Edits]
    common: Edits


def write_specs(allocatable: Allocatable, files: NodeFiles) -> Allocatable:
    """The result says whatever did not get into a spec, so that its name is never handed out.

    The spec of a feature that is off stays, since a running pod's container may still restart with it.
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
    """Raises IncompleteSpec for what they all need."""
    _require(files, NVIDIACTL)
    _require(files, UVM, "nvidia-modprobe -u -c=0")  # nvidia-smi works without it, and CUDA does not.
    common = Edits(nodes=files.device_nodes(*CONTROL_NODES)) + files.driver_edits(gpus[0].hardware.driver_version)
    devices: dict[str, Edits] = {}
    by_uuid: dict[str, Edits] = {}
    owners: dict[str, str] = {}
    annotations = {}
    problems = {}
    for gpu in gpus:
        named = mig_devices(gpu)
        whole = whole_device(gpu)
        # The whole of a GPU in MIG mode is of no use to a container, and is named only if it is what we offer.
        if is_given_whole(gpu, settings.mig_offering):
            named.append(whole)
        try:
            devices |= {each.name(settings.device_id_strategy): _device_edits(files, gpu, each) for each in named}
        except IncompleteSpec as error:
            problems[gpu.uuid] = str(error)
            continue
        by_uuid |= {each.uuid: devices[each.name(settings.device_id_strategy)] for each in named}
        owners |= {each.name(settings.device_id_strategy): gpu.uuid for each in named}
        if "enable-coherent-annotations" in settings.cdi_feature_flags and whole in named:
            coherent = str(gpu.hardware.coherent).lower()
            annotations[whole.name(settings.device_id_strategy)] = {"gpu.nvidia.com/coherent": coherent}
    try:
        write_spec(settings, "gpu", devices, common + NO_LEGACY_INJECTION, annotations)
    except SpecNotWritten as error:
        problems |= {uuid: str(error) for name, uuid in owners.items() if name not in error.covered}
    return _GpuSpec(problems, by_uuid, common + NO_LEGACY_INJECTION)


def _device_edits(files: NodeFiles, gpu: KnownGpu, device: Device) -> Edits:
    if device.mig_profile and len(device.nodes) < 3:  # Its GPU's, its GPU instance's and its compute instance's.
        raise IncompleteSpec(f"/proc/driver/nvidia-caps/mig-minors does not list {device.uuid}")
    edits = Edits(nodes=[_require(files, path) for path in device.nodes])
    draws = not device.mig_profile or "+gfx" in device.mig_profile
    return edits + files.display_edits(gpu.hardware.pci_address) if draws else edits


def _require(files: NodeFiles, path: str, maker: str = "nvidia-smi") -> DeviceNode:
    found = files.device_nodes(path)
    if not found:
        raise IncompleteSpec(f"there is no {path} yet; running {maker} on the host creates it")
    return found[0]
