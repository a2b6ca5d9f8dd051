"""Acts as the container runtime, for a container whose files are a folder."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from deviceapi.internal.runtime.addresses import POD_FOLDER, socket_path
from deviceapi.internal.vocabulary import DEVICE_MOUNTS, SHARED_TARGET_VARIABLE, VISIBLE_DEVICES
from deviceapi.v1alpha1 import Hardware
from deviceapi_fake._kubelet import Admission


def start_container(
    root: Path,
    admission: Admission,
    cdi_root: Path,
    gpus: Mapping[str, Hardware],
    nodes_by_variable: Mapping[str, list[str]],
) -> dict[str, str]:
    """Links to the sockets, makes an empty file for each other mount and node, and returns the variables."""
    variables = dict(admission.envs)
    mounts = dict(admission.mounts)
    nodes = list(admission.devices)
    for edits in _cdi_edits(admission, cdi_root):
        nodes += [node["path"] for node in edits.get("deviceNodes", ())]
        mounts |= {mount["containerPath"]: mount["hostPath"] for mount in edits.get("mounts", ())}
        variables |= dict(entry.split("=", 1) for entry in edits.get("env", ()))
    nodes += [node for name, paths in nodes_by_variable.items() if name in variables for node in paths]
    names = variables.get(VISIBLE_DEVICES, "").split(",")
    nodes += _nodes_of({*names, *(path.removeprefix(f"{DEVICE_MOUNTS}/") for path in mounts)}, gpus)
    for container_path in {*nodes, *mounts}:
        path = root / container_path.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        if Path(container_path).parent == POD_FOLDER:
            path.symlink_to(mounts[container_path])
        else:
            path.touch()
    if target := variables.get(SHARED_TARGET_VARIABLE):
        variables[SHARED_TARGET_VARIABLE] = f"unix://{root}{socket_path(target)}"
    return variables


def _cdi_edits(admission: Admission, cdi_root: Path) -> Iterator[dict[str, Any]]:
    names = [*admission.cdi_devices, *(name for value in admission.annotations.values() for name in value.split(","))]
    for spec in (json.loads(path.read_text()) for path in (*cdi_root.glob("*.json"), *cdi_root.glob("*.yaml"))):
        if chosen := [device for device in spec["devices"] if f"{spec['kind']}={device['name']}" in names]:
            yield from (section.get("containerEdits", {}) for section in (spec, *chosen))


def _nodes_of(names: set[str], gpus: Mapping[str, Hardware]) -> Iterator[str]:
    """Yields the device nodes that NVIDIA's runtime adds for these UUIDs or indexes."""
    for uuid, gpu in gpus.items():
        migs = [mig for mig in gpu.mig_devices if not names.isdisjoint((mig.uuid, f"{gpu.index}:{mig.index}"))]
        if migs or not names.isdisjoint((uuid, str(gpu.index))):
            yield f"/dev/nvidia{gpu.minor_number}"
            yield from (node for mig in migs for node in mig.capability_nodes)
