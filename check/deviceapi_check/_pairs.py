"""Pairs each value that the server reports with the same value in `nvidia-smi`'s reports."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from deviceapi.v1alpha1 import Gpu, Hardware, Link, Readings, Vitals
from deviceapi_check._smi import SmiReport, flag_at, number_at, text_at

Value = str | float | bool | None

_MIB = 2**20
# nvidia-smi spells these out. The other brands differ from ours only in case and spaces.
_VGPU_BRANDS = {
    "NVIDIA Virtual Applications": "NvidiaVApps",
    "NVIDIA Virtual PC": "NvidiaVPC",
    "NVIDIA Virtual Compute Server": "NvidiaVCS",
    "NVIDIA RTX Virtual Workstation": "NvidiaVWS",
}
_CLOCK_REASONS = {
    "Idle": "gpu_idle",
    "ApplicationClocks": "applications_clocks_setting",
    "PowerCap": "sw_power_cap",
    "HardwareSlowdown": "hw_slowdown",
    "SyncBoost": "sync_boost",
    "SoftwareThermal": "sw_thermal_slowdown",
    "HardwareThermal": "hw_thermal_slowdown",
    "PowerBrake": "hw_power_brake_slowdown",
    "DisplayClocks": "display_clocks_setting",
}
_PCIE_CELLS = {
    "Board": "PIX",
    "Switch": "PIX",
    "Switches": "PXB",
    "HostBridge": "PHB",
    "NumaNode": "NODE",
    "System": "SYS",
}


class Pair(NamedTuple):
    """One value by both accounts. None stands for a value that is not reported."""

    name: str
    ours: Value
    theirs: Value
    tolerance: float = 0


def fact_pairs(hardware: Hardware, report: SmiReport, gpu: Element) -> Iterator[Pair]:
    yield Pair("index", hardware.index, report.root.findall("gpu").index(gpu))
    yield Pair("product_name", hardware.product_name, text_at(gpu, "product_name"))
    brand = text_at(gpu, "product_brand")
    yield Pair("brand", hardware.brand.lower(), brand and _VGPU_BRANDS.get(brand, brand).replace(" ", "").lower())
    yield Pair("architecture", hardware.architecture, text_at(gpu, "product_architecture"))
    yield Pair("serial", hardware.serial, text_at(gpu, "serial"))
    yield Pair("minor_number", hardware.minor_number, number_at(gpu, "minor_number"))
    address = text_at(gpu, "pci/pci_bus_id")
    yield Pair("pci_address", hardware.pci_address, address and re.sub(r"^0+(?=\w{4})", "", address.lower()))
    yield Pair("memory in MiB", hardware.memory_bytes // _MIB, number_at(gpu, "fb_memory_usage/total"), 1)
    yield Pair("driver_version", hardware.driver_version, _version(report, "driver_version"))
    yield Pair("cuda_version", hardware.cuda_version, _version(report, "cuda_version"))
    if hardware.addressing_mode:  # nvidia-smi showed it for years before NVML had a call for it.
        yield Pair("addressing_mode", hardware.addressing_mode, text_at(gpu, "addressing_mode"))
    yield Pair("mig_enabled", hardware.mig_enabled if hardware.mig_capable else None, _is_mig_enabled(gpu))
    yield from _mig_pairs(hardware, gpu)


def _mig_pairs(hardware: Hardware, gpu: Element) -> Iterator[Pair]:
    listed = gpu.findall("mig_devices/mig_device")
    if hardware.mig_devices or listed:
        yield Pair("MIG devices", len(hardware.mig_devices), len(listed))
    for mig, theirs in zip(hardware.mig_devices, listed, strict=False):
        for name, ours, path in (
            ("gpu_instance_id", mig.gpu_instance_id, "gpu_instance_id"),
            ("compute_instance_id", mig.compute_instance_id, "compute_instance_id"),
            ("memory in MiB", mig.memory_bytes // _MIB, "fb_memory_usage/total"),
            ("multiprocessors", mig.multiprocessors, "device_attributes/shared/multiprocessor_count"),
            ("copy_engines", mig.copy_engines, "device_attributes/shared/copy_engine_count"),
        ):
            yield Pair(f"MIG device {mig.index} {name}", ours, number_at(theirs, path))


def vital_pairs(vitals: Vitals, gpu: Element) -> Iterator[Pair]:
    widths = "pci/pci_gpu_link_info/link_widths"
    retired = [f"retired_pages/{cause}_bit_retirement/retired_count" for cause in ("multiple_single", "double")]
    theirs: dict[str, Value] = {
        "ecc_enabled": flag_at(gpu, "ecc_mode/current_ecc"),
        "uncorrectable_ecc_errors": _ecc_errors(gpu, "uncorrectable"),
        "remapped_rows_correctable": number_at(gpu, "remapped_rows/remapped_row_corr"),
        "remapped_rows_uncorrectable": number_at(gpu, "remapped_rows/remapped_row_unc"),
        "remap_pending": flag_at(gpu, "remapped_rows/remapped_row_pending"),
        "remap_failed": flag_at(gpu, "remapped_rows/remapped_row_failure"),
        "retired_pages": _sum_at(gpu, retired),
        "retirement_pending": flag_at(gpu, "retired_pages/pending_retirement", "retired_pages/pending_blacklist"),
        "hardware_slowdown": _clock_reason(gpu, "HardwareSlowdown"),
        "thermal_slowdown": _clock_reason(gpu, "HardwareThermal"),
        "power_brake_slowdown": _clock_reason(gpu, "PowerBrake"),
        "pcie_width": number_at(gpu, f"{widths}/current_link_width") or None,
        "max_pcie_width": number_at(gpu, f"{widths}/max_link_width") or None,
        "fabric_state": _fabric_state(gpu),
        "fabric_clique": _fabric_clique(gpu),
    }
    return (Pair(name, getattr(vitals, name), value) for name, value in theirs.items())


def reading_pairs(readings: Readings, gpu: Element) -> Iterator[Pair]:
    """The tolerances cover how far a value moves between two samples, and still catch a wrong unit or sensor."""
    draws = [f"gpu_power_readings/{name}" for name in ("power_draw", "average_power_draw", "instant_power_draw")]
    limits = ["gpu_power_readings/current_power_limit", "power_readings/enforced_power_limit"]
    theirs = {
        "temperature_celsius": (number_at(gpu, "temperature/gpu_temp"), 5),
        "power_watts": (number_at(gpu, *draws, "power_readings/power_draw"), 30),
        "power_limit_watts": (number_at(gpu, *limits), 1),
        "sm_clock_mhz": (number_at(gpu, "clocks/sm_clock"), 100),
        "memory_clock_mhz": (number_at(gpu, "clocks/mem_clock"), 10),
        "utilization_percent": (number_at(gpu, "utilization/gpu_util"), 20),
        "memory_utilization_percent": (number_at(gpu, "utilization/memory_util"), 20),
        "correctable_ecc_errors": (_ecc_errors(gpu, "correctable"), 0),
        "uncorrectable_ecc_errors": (_ecc_errors(gpu, "uncorrectable"), 0),
        "pcie_replays": (number_at(gpu, "pci/replay_counter"), 0),
    }
    for name, (value, tolerance) in theirs.items():
        yield Pair(name, getattr(readings, name), value, tolerance)
    used = None if readings.memory_used_bytes is None else readings.memory_used_bytes // _MIB
    yield Pair("memory used in MiB", used, number_at(gpu, "fb_memory_usage/used"), 64)
    for reason in _CLOCK_REASONS:
        yield Pair(f"clock reason {reason}", reason in readings.clock_reasons, _clock_reason(gpu, reason))


def link_pairs(
    gpu: Gpu, peers: Mapping[str, Hardware], topology: Mapping[tuple[int, int], str], nvlinks_up: Mapping[str, int]
) -> Iterator[Pair]:
    hardware = gpu.status.hardware
    yield Pair("nvlinks_up", gpu.status.vitals.nvlinks_up or 0, nvlinks_up.get(gpu.spec.uuid))
    for link in hardware.links:
        if peer := peers.get(link.peer_uuid):
            ours = _topology_cell(hardware, link, peer)
            theirs = topology.get((hardware.index, peer.index))
            # nvidia-smi works out PCIe paths from sysfs, and says PIX for every GPU that sysfs lacks.
            is_a_guess = theirs == "PIX" and not hardware.pci_class and ours in _PCIE_CELLS.values()
            yield Pair(f"link to GPU {peer.index}", ours, None if is_a_guess else theirs)


def _topology_cell(hardware: Hardware, link: Link, peer: Hardware) -> str | None:
    nvlinks = link.nvlinks or min(hardware.nvswitch_links, peer.nvswitch_links)
    return f"NV{nvlinks}" if nvlinks else _PCIE_CELLS.get(link.pcie)


def label_pairs(labels: Mapping[str, str], report: SmiReport) -> Iterator[Pair]:
    """Under the mixed MIG strategy, the `gpu.*` labels describe the commonest product among the whole GPUs."""
    gpus = list(report.gpus.values())
    whole = [gpu for gpu in gpus if not _is_mig_enabled(gpu)]
    products = Counter(text_at(gpu, "product_name") or "" for gpu in whole)
    cliques = {_fabric_clique(gpu) for gpu in gpus} - {None}
    theirs = {
        "cuda.driver-version.full": _version(report, "driver_version"),
        "cuda.runtime-version.full": _version(report, "cuda_version"),
        "mig.capable": str(any(_is_mig_enabled(gpu) is not None for gpu in gpus)).lower(),
        "gpu.clique": cliques.pop() if len(cliques) == 1 else None,
        "gpu.count": str(max(products.values(), default=0)),
    }
    if whole:
        product = min(products, key=lambda name: (-products[name], name))
        first = next(gpu for gpu in whole if (text_at(gpu, "product_name") or "") == product)
        architecture = text_at(first, "product_architecture")
        memory = text_at(first, "fb_memory_usage/total")
        theirs["gpu.product"] = "-".join(re.sub(r"[^\w. -]", "", product).split())
        theirs["gpu.family"] = architecture and architecture.lower().replace(" ", "-")
        theirs["gpu.memory"] = memory and memory.removesuffix(" MiB")
    for name, value in theirs.items():
        yield Pair(f"nvidia.com/{name}", labels.get(f"nvidia.com/{name}"), value)
    if mig_devices := sum(len(gpu.findall("mig_devices/mig_device")) for gpu in gpus):
        counts = [int(count) for name, count in labels.items() if re.fullmatch(r"nvidia.com/mig-.*\.count", name)]
        yield Pair("the sum of nvidia.com/mig-*.count", sum(counts), mig_devices)


def _version(report: SmiReport, tag: str) -> str | None:
    version = re.match(r"[\d.]+", text_at(report.root, tag) or "")
    return version[0] if version else None


def _is_mig_enabled(gpu: Element) -> bool | None:
    return flag_at(gpu, "mig_mode/current_mig")


def _clock_reason(gpu: Element, reason: str) -> bool | None:
    tag = _CLOCK_REASONS[reason]
    return flag_at(gpu, *(f"clocks_{word}_reasons/clocks_{word}_reason_{tag}" for word in ("event", "throttle")))


def _ecc_errors(gpu: Element, kind: str) -> float | None:
    """Before Turing there is a total for single and for double bits. Since then each kind of memory has a count."""
    bits = "single_bit" if kind == "correctable" else "double_bit"
    paths = [f"{bits}/total", f"dram_{kind}", f"sram_{kind}", f"sram_{kind}_parity", f"sram_{kind}_secded"]
    return _sum_at(gpu, [f"ecc_errors/volatile/{path}" for path in paths])


def _sum_at(gpu: Element, paths: Sequence[str]) -> float | None:
    numbers = [number for path in paths if (number := number_at(gpu, path)) is not None]
    return sum(numbers) if numbers else None


def _fabric_state(gpu: Element) -> str | None:
    state = text_at(gpu, "fabric/state")
    if state == "Completed" and (gpu.findtext("fabric/status") or "").strip() != "Success":
        return "Failed"
    return state and state.replace(" ", "")


def _fabric_clique(gpu: Element) -> str | None:
    cluster = text_at(gpu, "fabric/clusterUuid") or ""
    if _fabric_state(gpu) != "Completed" or not cluster.strip("0-"):
        return None
    return f"{cluster.lower()}.{text_at(gpu, 'fabric/cliqueId')}"
