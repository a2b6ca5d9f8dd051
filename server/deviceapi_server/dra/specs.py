"""A CDI spec for each claim, under the names that NVIDIA's driver gives it."""

from dataclasses import replace
from pathlib import Path

from deviceapi.internal.runtime.addresses import READ_ONLY_FOLDER
from deviceapi.internal.vocabulary import SHARED_TARGET_VARIABLE
from deviceapi.wire.device_v1alpha1 import PreparedClaim, PreparedDevice
from deviceapi_server.driver.files.edits import Edits, Mount
from deviceapi_server.driver.files.specs import spec_text
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.provisioning.cdi import NO_LEGACY_INJECTION
from deviceapi_server.system.folders import replace_file

_KIND = "k8s.gpu.nvidia.com/claim"


def cdi_name(claim_uid: str, device: str) -> str:
    """Not by the device's UUID: the kubelet adds a second Prepare's names to the first's, even after a reboot."""
    return f"{_KIND}={claim_uid}-{device}"


def spec_path(cdi_root: str, claim_uid: str) -> Path:
    return Path(cdi_root, f"k8s.gpu.nvidia.com-claim_{claim_uid}.yaml")


def spec_of(claim: PreparedClaim, allocatable: Allocatable) -> bytes | None:
    """JSON, which is YAML too. None while some device cannot be described."""
    devices = {f"{claim.uid}-{each.name}": _edits_of(each, allocatable) for each in claim.devices}
    described = {name: edits for name, edits in devices.items() if edits}
    if allocatable.hook_program is None or len(described) < len(devices):
        return None
    has_a_gpu = any(each.uuid for each in claim.devices)
    common = allocatable.common_edits if has_a_gpu else NO_LEGACY_INJECTION
    return spec_text(
        replace(allocatable.settings, cdi_hook_path=allocatable.hook_program.path), _KIND, described, common, {}
    )


def write_if_other(path: Path, text: bytes) -> None:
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
    if settings.share_api_with_pods and (socket := settings.read_only_bind_address):
        mount = Mount(str(READ_ONLY_FOLDER), settings.read_only_host_folder or str(socket.parent))
        edits += Edits(env=[f"{SHARED_TARGET_VARIABLE}=unix://{READ_ONLY_FOLDER / socket.name}"], mounts=[mount])
    return edits


def _auxiliary(name: str, allocatable: Allocatable) -> Edits | None:
    auxiliary = allocatable.auxiliaries[name]
    return None if auxiliary.problem else auxiliary.edits + Edits(env=[f"NVIDIA_{name.upper()}=enabled"])
