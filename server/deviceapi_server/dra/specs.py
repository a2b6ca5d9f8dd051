"""Builds each claim's CDI spec, under the same names that NVIDIA's DRA driver uses."""

from dataclasses import replace
from pathlib import Path

from deviceapi.wire.device_v1alpha1 import PreparedClaim, PreparedDevice
from deviceapi_server.driver.files.edits import Edits
from deviceapi_server.driver.files.specs import spec_text
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.provisioning.cdi import NO_LEGACY_INJECTION
from deviceapi_server.system.folders import replace_file
from deviceapi_server.tenants.access import Access

_KIND = "k8s.gpu.nvidia.com/claim"


def cdi_name(claim_uid: str, device: str) -> str:
    """Returns the CDI name of a claim's device.

    It leaves out the device's UUID, because the kubelet adds the names from a second Prepare to those from the first,
    even after a reboot.
    """
    return f"{_KIND}={claim_uid}-{device}"


def spec_path(cdi_root: str, claim_uid: str) -> Path:
    return Path(cdi_root, f"k8s.gpu.nvidia.com-claim_{claim_uid}.yaml")


def spec_of(claim: PreparedClaim, allocatable: Allocatable) -> bytes | None:
    """Returns a claim's spec as JSON, which is valid YAML, or None if one of its devices is unavailable."""
    devices = {f"{claim.uid}-{device.name}": _edits_of(device, allocatable) for device in claim.devices}
    described = {name: edits for name, edits in devices.items() if edits}
    if allocatable.hook_program is None or len(described) < len(devices):
        return None
    has_a_gpu = any(device.uuid for device in claim.devices)
    common = allocatable.common_edits if has_a_gpu else NO_LEGACY_INJECTION
    if has_a_gpu and allocatable.settings.share_api_with_pods:
        access = Access.of_claim(claim)
        variables = [f"{name}={value}" for name, value in access.variables.items()]
        common += Edits(env=variables, mounts=[access.mount(allocatable.settings)])
    return spec_text(
        replace(allocatable.settings, cdi_hook_path=allocatable.hook_program.path), _KIND, described, common, {}
    )


def write_if_changed(path: Path, text: bytes) -> None:
    if not path.exists() or path.read_bytes() != text:
        replace_file(path, text, 0o644)


def _edits_of(device: PreparedDevice, allocatable: Allocatable) -> Edits | None:
    if not device.uuid:
        return _auxiliary(device.name.partition("-")[0], allocatable)
    edits = allocatable.device_edits.get(device.uuid)
    if edits is None:
        return None
    settings = allocatable.settings
    for name in settings.bundled_auxiliaries:
        edits += _auxiliary(name, allocatable) or Edits()
    edits += Edits(nodes=list(allocatable.imex_channels.values()))
    return edits


def _auxiliary(name: str, allocatable: Allocatable) -> Edits | None:
    auxiliary = allocatable.auxiliaries[name]
    return None if auxiliary.problem else auxiliary.edits + Edits(env=[f"NVIDIA_{name.upper()}=enabled"])
