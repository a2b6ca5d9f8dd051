"""A stand-in nvidia-smi, whose reports have the shapes of schemas 11 (drivers to 525), 12 and 13 (from 580)."""

from xml.etree import ElementTree

from tests.support.nvml import MIG_PROFILES, VERSION

VITALS = {
    "ecc": 1,
    "uncorrected": 0,
    "corrected": 7,
    "rows_correctable": 2,
    "rows_uncorrectable": 1,
    "remap_pending": 0,
    "remap_failed": 0,
    "clock_reasons": 0x1,
    "pcie_width": 8,
    "max_pcie_width": 16,
    "pcie_replays": 4,
    "celsius": 41,
    "milliwatts": 88_000,
    "limit_milliwatts": 400_000,
    "sm_mhz": 210,
    "memory_mhz": 1215,
    "use": 0,
    "memory_use": 0,
    "fabric_state": 3,
    "fabric_status": 0,
    "cluster": 0xAB,
    "clique": 9,
}
"""For the stand-in NVML. The reports show the same."""


def gpu_values(gpu, schema=12):
    """The values of one GPU of the stand-in NVML, by their paths in the XML."""
    reasons = "clocks_throttle_reason" if schema == 11 else "clocks_event_reason"
    values = {
        "product_name": gpu["name"],
        "product_brand": "NVIDIA",
        "product_architecture": "Ampere",
        "serial": gpu["serial"],
        "uuid": gpu["uuid"],
        "minor_number": gpu["minor"],
        "mig_mode/current_mig": "Enabled" if gpu["mig_enabled"] else "Disabled",
        "pci/pci_bus_id": gpu["bus_id"],
        "pci/pci_gpu_link_info/link_widths/max_link_width": "16x",
        "pci/pci_gpu_link_info/link_widths/current_link_width": "8x",
        "pci/replay_counter": 4,
        f"{reasons}s/{reasons}_gpu_idle": "Active",
        f"{reasons}s/{reasons}_hw_slowdown": "Not Active",
        f"{reasons}s/{reasons}_hw_thermal_slowdown": "Not Active",
        "fb_memory_usage/total": f"{gpu['memory_mib']} MiB",
        "fb_memory_usage/used": "0 MiB",
        "utilization/gpu_util": "0 %",
        "ecc_mode/current_ecc": "Enabled",
        "ecc_errors/volatile/sram_correctable": 3,
        "ecc_errors/volatile/dram_correctable": 4,
        "ecc_errors/volatile/dram_uncorrectable": 0,
        "retired_pages/double_bit_retirement/retired_count": "N/A",
        "remapped_rows/remapped_row_corr": 2,
        "remapped_rows/remapped_row_unc": 1,
        "remapped_rows/remapped_row_pending": "No",
        "remapped_rows/remapped_row_failure": "No",
        "temperature/gpu_temp": "43 C",
        "clocks/sm_clock": "210 MHz",
        "clocks/mem_clock": "1215 MHz",
        "fabric/state": "Completed",
        "fabric/status": "Success",
        "fabric/cliqueId": 9,
        "fabric/clusterUuid": "00000000-0000-0000-0000-0000000000ab",
    }
    power = {
        11: {"power_readings/power_draw": "91.50 W", "power_readings/enforced_power_limit": "400.00 W"},
        12: {"gpu_power_readings/power_draw": "91.50 W", "gpu_power_readings/current_power_limit": "400.00 W"},
        13: {"gpu_power_readings/average_power_draw": "91.50 W", "gpu_power_readings/current_power_limit": "400.00 W"},
    }
    return values | power[schema]


def _fill(element, values):
    for path, value in values.items():
        parent = element
        for tag in path.split("/"):
            child = parent.find(tag)
            parent = ElementTree.SubElement(parent, tag) if child is None else child
        parent.text = str(value)


def report(gpus, schema=12, lies=None):
    """`lies` replaces values of the first GPU."""
    root = ElementTree.Element("nvidia_smi_log")
    _fill(root, {"driver_version": VERSION, "cuda_version": "12.8", "attached_gpus": len(gpus)})
    for gpu in gpus:
        element = ElementTree.SubElement(root, "gpu", id=gpu["bus_id"])
        _fill(element, gpu_values(gpu, schema) | (lies if lies and gpu is gpus[0] else {}))
        devices = ElementTree.SubElement(element, "mig_devices")
        for index, mig in enumerate(gpu.get("mig", ())):
            memory = next(each["memory_mib"] for each in MIG_PROFILES if each["id"] == mig["profile_id"])
            values = {"index": index, "gpu_instance_id": mig["gi"], "fb_memory_usage/total": f"{memory} MiB"}
            _fill(ElementTree.SubElement(devices, "mig_device"), values)
    head = f'<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v{schema}.dtd">\n'
    return head + ElementTree.tostring(root, "unicode")


def topology(count, cell):
    names = [f"GPU{index}" for index in range(count)]
    rows = [[name, *(" X " if other == name else cell for other in names), "SYS", "0-63", "0"] for name in names]
    header = "\t\x1b[4m" + "\t".join([*names, "NIC0", "CPU Affinity", "NUMA Affinity"]) + "\x1b[0m"
    return "\n".join([header, *map("\t".join, rows), "", "Legend:", "", "  X    = Self"])


def nvlinks(gpus, links):
    states = [f"\t Link {link}: 25 GB/s" for link in range(links)] + [f"\t Link {links}: <inactive>"]
    lines = ([f"GPU {index}: {gpu['name']} (UUID: {gpu['uuid']})", *states] for index, gpu in enumerate(gpus))
    return "".join(f"{line}\n" for section in lines for line in section)


def install(program, *, xml, matrix, links):
    """It answers only the three queries, so that a call which could change something fails."""
    for name, text in {"-q -x": xml, "topo -m": matrix, "nvlink -s": links}.items():
        program.with_name(f"{program.name} {name}").write_text(text)
    program.write_text('#!/bin/sh\nexec cat "$0 $*"\n')
    program.chmod(0o755)
