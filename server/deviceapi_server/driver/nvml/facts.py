"""Reads each GPU's hardware description, links and MIG devices from NVML and the kernel."""

import contextlib
import ctypes
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pynvml as nvml

from deviceapi.wire.device_v1alpha1 import Hardware, MigDevice
from deviceapi_server.driver.interface import MigLayout
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.driver.nvml.calls import Handle, best_effort, optional

_PCIE_LEVELS = {0: "Board", 10: "Switch", 20: "Switches", 30: "HostBridge", 40: "NumaNode", 50: "System"}
# The keys are the values of NVML_GPU_INSTANCE_PROFILE_*, because older bindings lack the newer constants.
_PROFILE_SUFFIXES = {
    7: "+me",
    8: "+me",
    10: "+gfx",
    11: "+gfx",
    12: "+gfx",
    13: "-me",
    14: "-me",
    15: "+me.all",
    16: "+me.all",
    17: "+gfx",
}
_REMOTE_IS_SWITCH = 2
_ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}
# fmt: off
_BRANDS = dict(enumerate((
    "Unknown", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NvidiaVApps", "NvidiaVPC", "NvidiaVCS",
    "NvidiaVWS", "NvidiaCloudGaming", "QuadroRTX", "NvidiaRTX", "Nvidia", "GeForceRTX", "TitanRTX",
)))
_ARCHITECTURES = dict(enumerate((
    "Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere", "Ada Lovelace", "Hopper", "Blackwell",
), start=2)) | {13: "Rubin"}
# fmt: on
_GSP_VERSION_BYTES = 0x40


def describe(handle: Handle, index: int, driver_version: str, kernel: Kernel) -> Hardware:
    address = _pci_address(nvml.nvmlDeviceGetPciInfo(handle))
    addressing = _enum_name(_ADDRESSING_MODES, getattr(nvml, "nvmlDeviceGetAddressingMode", None), handle)
    capability = best_effort(nvml.nvmlDeviceGetCudaComputeCapability, handle)
    cuda = best_effort(nvml.nvmlSystemGetCudaDriverVersion)
    hardware = Hardware(
        product_name=nvml.nvmlDeviceGetName(handle),
        serial=best_effort(nvml.nvmlDeviceGetSerial, handle),
        memory_bytes=_memory_bytes(handle),
        index=index,
        minor_number=nvml.nvmlDeviceGetMinorNumber(handle),
        pci_address=address,
        numa_node=kernel.numa_node(address),
        driver_version=driver_version,
        mig_enabled=is_mig_enabled(handle),
        coherent=addressing == "ATS",
        brand=_enum_name(_BRANDS, nvml.nvmlDeviceGetBrand, handle),
        architecture=_enum_name(_ARCHITECTURES, nvml.nvmlDeviceGetArchitecture, handle),
        compute_capability=".".join(map(str, capability or ())),
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
        pcie_root=kernel.pcie_root(address),
        pci_bridges=kernel.pci_bridges(address),
        addressing_mode=addressing,
        mig_capable=optional(nvml.nvmlDeviceGetMigMode, handle) is not None,
        pci_class=kernel.pci_class(address),
        vbios_version=best_effort(nvml.nvmlDeviceGetVbiosVersion, handle),
        gsp_firmware_version=best_effort(_gsp_firmware_version, handle),
        inforom_version=best_effort(nvml.nvmlDeviceGetInforomImageVersion, handle),
        part_number=best_effort(nvml.nvmlDeviceGetBoardPartNumber, handle),
    )
    if hardware.mig_enabled:
        hardware.mig_devices.extend(_mig_devices(handle, hardware))
    return hardware


def _gsp_firmware_version(handle: Handle) -> str:
    """Calls the library directly, since nvidia-ml-py's wrapper differs between its versions."""
    version = ctypes.create_string_buffer(_GSP_VERSION_BYTES)
    if code := nvml._nvmlGetFunctionPointer("nvmlDeviceGetGspFirmwareVersion")(handle, version):  # noqa: SLF001
        raise nvml.NVMLError(code)
    return version.value.decode(errors="replace")


def _enum_name(names: Mapping[int, str], query: Callable[[Handle], int] | None, handle: Handle) -> str:
    """Returns the name of the enum value that `query` gives, or "". `query` is None if older bindings lack it."""
    number = query and best_effort(query, handle)
    return "" if number is None else names.get(number, "Unknown")


def _memory_bytes(handle: Handle) -> int:
    """Returns the GPU's total memory, or 0 if it is unavailable.

    MIG resource names depend on it, so a failure is tolerated only for a GPU that awaits a reset, after which it is
    read again.
    """
    try:
        memory = optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_RESET_REQUIRED:
            raise
        return 0
    return int(memory.total) if memory else 0


def add_links(handles: Mapping[str, Handle], gpus: Mapping[str, Hardware]) -> None:
    """Adds the NVLink and PCIe links between the GPUs.

    Links only guide placement, so an unreadable link is left out, and its GPU is still served.
    """
    for uuid, hardware in gpus.items():
        peers: Counter[str] = Counter()
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            with contextlib.suppress(nvml.NVMLError, ValueError):  # The far end may have no PCI address.
                if not nvml.nvmlDeviceGetNvLinkState(handles[uuid], link):
                    continue
                if optional(nvml.nvmlDeviceGetNvLinkRemoteDeviceType, handles[uuid], link) == _REMOTE_IS_SWITCH:
                    hardware.nvswitch_links += 1
                else:
                    peers[_pci_address(nvml.nvmlDeviceGetNvLinkRemotePciInfo(handles[uuid], link))] += 1
        for peer_uuid, peer in gpus.items():
            if peer_uuid != uuid:
                added = hardware.links.add(peer_uuid=peer_uuid, nvlinks=peers[peer.pci_address])
                with contextlib.suppress(nvml.NVMLError):
                    level = nvml.nvmlDeviceGetTopologyCommonAncestor(handles[uuid], handles[peer_uuid])
                    added.pcie = _PCIE_LEVELS.get(level, "")


def _pci_address(info: Any) -> str:
    domain, rest = info.busId.lower().split(":", 1)
    return f"{int(domain, 16):04x}:{rest}"


def mig_layout(gpu: Handle) -> MigLayout | None:
    try:
        if not is_mig_enabled(gpu):
            return MigLayout(False, ())
        return MigLayout(True, tuple(nvml.nvmlDeviceGetUUID(handle) for _, handle in mig_handles(gpu)))
    except nvml.NVMLError:
        return None


def is_mig_enabled(gpu: Handle) -> bool:
    current, _pending = optional(nvml.nvmlDeviceGetMigMode, gpu) or (None, None)
    return bool(current == nvml.NVML_DEVICE_MIG_ENABLE)


def mig_handles(gpu: Handle) -> Iterator[tuple[int, Handle]]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        try:
            yield index, nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
        except nvml.NVMLError as error:
            if error.value not in (nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_ERROR_INVALID_ARGUMENT):
                raise


def _mig_devices(gpu: Handle, hardware: Hardware) -> Iterator[MigDevice]:
    minors = _capability_minors()
    for index, handle in mig_handles(gpu):
        gi = nvml.nvmlDeviceGetGpuInstanceId(handle)
        ci = nvml.nvmlDeviceGetComputeInstanceId(handle)
        attributes = nvml.nvmlDeviceGetAttributes(handle)
        instance = f"gpu{hardware.minor_number}/gi{gi}"
        capabilities = (f"{instance}/access", f"{instance}/ci{ci}/access")
        # This call needs the MIG monitor capability.
        instance_handle = optional(nvml.nvmlDeviceGetGpuInstanceById, gpu, gi)
        info = None if instance_handle is None else nvml.nvmlGpuInstanceGetInfo(instance_handle)
        yield MigDevice(
            uuid=nvml.nvmlDeviceGetUUID(handle),
            index=index,
            profile=_profile(gpu, handle, info and info.profileId, attributes, hardware.memory_bytes),
            gpu_instance_id=gi,
            compute_instance_id=ci,
            memory_bytes=attributes.memorySizeMB * 2**20,
            capability_nodes=[f"/dev/nvidia-caps/nvidia-cap{minors[name]}" for name in capabilities if name in minors],
            profile_id=info and info.profileId,
            placement_start=info and info.placement.start,
            placement_size=info and info.placement.size,
            multiprocessors=attributes.multiprocessorCount,
            copy_engines=attributes.sharedCopyEngineCount,
            decoders=attributes.sharedDecoderCount,
            encoders=attributes.sharedEncoderCount,
            jpeg_engines=attributes.sharedJpegCount,
            ofa_engines=attributes.sharedOfaCount,
        )


def _capability_minors() -> dict[str, str]:
    try:
        lines = Path("/proc/driver/nvidia-caps/mig-minors").read_text().splitlines()
    except OSError:
        return {}
    return {name: minor for name, _, minor in (line.partition(" ") for line in lines)}


def _profile(gpu: Handle, mig: Handle, profile_id: int | None, attributes: Any, total_bytes: int) -> str:
    """Computes a MIG profile's name as NVIDIA's plugin does.

    Resources are named after it, and NVML's own name may round differently.
    """
    if profile_id is None or not total_bytes:  # Reading either needs the MIG monitor capability.
        return str(nvml.nvmlDeviceGetName(mig).rpartition("MIG ")[2])
    suffix = ""
    for number, text in _PROFILE_SUFFIXES.items():
        info = _profile_info(gpu, number)
        if info is not None and info.id == profile_id:
            suffix = text
    eighths = math.ceil(attributes.memorySizeMB * 2**20 / total_bytes * 8)
    gigabytes = math.floor(eighths / 8 * math.ceil(total_bytes / 2**30) + 0.5)
    gpu_slices = attributes.gpuInstanceSliceCount
    compute_slices = attributes.computeInstanceSliceCount
    prefix = f"{compute_slices}c." if compute_slices != gpu_slices else ""
    return f"{prefix}{gpu_slices}g.{gigabytes}gb{suffix}"


def _profile_info(gpu: Handle, number: int) -> Any | None:
    """Queries a profile, falling back to version 1 of the call, which is all that driver 470 has."""
    query = nvml.nvmlDeviceGetGpuInstanceProfileInfo
    return optional(query, gpu, number) or optional(query, gpu, number, 1)
