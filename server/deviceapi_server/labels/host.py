"""Reads the label values that need no driver: the machine type and the vGPU host's details."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from deviceapi_server.driver.kernel import Kernel

MACHINE_TYPE_FILE = "/sys/class/dmi/id/product_name"

# Offsets and values in a PCI device's configuration space.
_STATUS = 0x06
_HAS_CAPABILITIES = 0x10
_FIRST_CAPABILITY = 0x34
_VENDOR_SPECIFIC = 0x09
_VGPU_SIGNATURE = b"VF"
_TEXT_BYTES = 10


class HostLabels(NamedTuple):
    """The machine's type, and its vGPU labels by key."""

    machine_type: str | None
    """None if it cannot be read."""
    vgpu: Mapping[str, str]


def read_host(machine_type_file: str, kernel: Kernel) -> HostLabels:
    try:
        machine_type = Path(machine_type_file).read_text(errors="replace").strip()
    except OSError:
        machine_type = None
    configs = kernel.nvidia_pci_configs()  # A bus that is hidden, or shows no GPU, says nothing of a vGPU.
    return HostLabels(machine_type, _vgpu_labels(configs) if configs else {})


def _vgpu_labels(configs: list[bytes]) -> dict[str, str]:
    """Returns the vGPU labels.

    A vGPU's vendor capability holds a signature followed by records, and the record of type 0 names the host's driver.
    """
    vgpus = [capability[5:] for capability in map(_vendor_capability, configs) if capability[3:5] == _VGPU_SIGNATURE]
    labels = {"vgpu.present": str(bool(vgpus)).lower()}
    for records in vgpus:
        start = 0
        while start + 1 < len(records) and records[start] and records[start + 1]:
            start += records[start + 1]
        texts = records[start + 2 :]
        if len(texts) >= 2 * _TEXT_BYTES and records[start] == 0:
            labels["vgpu.host-driver-version"] = texts[:_TEXT_BYTES].strip(b"\0").decode(errors="ignore")
            labels["vgpu.host-driver-branch"] = (
                texts[_TEXT_BYTES : 2 * _TEXT_BYTES].strip(b"\0").decode(errors="ignore")
            )
    return labels


def _vendor_capability(config: bytes) -> bytes:
    """Returns the vendor-specific capability, or b"".

    Capabilities form a linked list, in which each entry starts with its type, the next entry's offset and its length.
    """
    offset = config[_FIRST_CAPABILITY] if config[_STATUS] & _HAS_CAPABILITIES else 0
    seen = set()
    while 0 < offset < len(config) - 2 and offset not in seen:
        if config[offset] == _VENDOR_SPECIFIC:
            return config[offset : offset + config[offset + 2]]
        seen.add(offset)
        offset = config[offset + 1]
    return b""
