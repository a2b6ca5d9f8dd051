"""Computes a node's labels, with the names and values that NVIDIA's GPU feature discovery gives them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from deviceapi.internal.fleet.mirrors import label_value
from deviceapi.wire.device_v1alpha1 import Hardware, MigDevice
from deviceapi_server.config.settings import Settings
from deviceapi_server.labels.host import HostLabels
from deviceapi_server.node.model.assignments import GPU_RESOURCE, Assignment, assign, is_excluded
from deviceapi_server.node.model.devices import KnownGpu

Labels = dict[str, object]

_PREFIX = "nvidia.com/"
_NAME_LENGTH = 63
_MODES = {0x030200: "compute", 0x030000: "graphics"}
# The first compute capability of each family. Within a major version, the last entry that a GPU reaches applies.
_FAMILIES = {
    (1, 0): "tesla",
    (2, 0): "fermi",
    (3, 0): "kepler",
    (5, 0): "maxwell",
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 9): "ada-lovelace",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (12, 0): "blackwell",
    (13, 0): "rubin",
}


def labels_of(
    gpus: Sequence[KnownGpu],
    cliques: Collection[str],
    host: HostLabels,
    settings: Settings,
    *,
    counts_split_gpus: bool = False,
) -> dict[str, str]:
    """Returns the node's labels. All are valid Kubernetes labels, and the same input always gives the same result.

    A label whose fact could not be read is left out.
    With `counts_split_gpus`, `gpu.count` includes GPUs that are offered only as MIG devices, as NVIDIA's does.
    """
    labels: Labels = dict(host.vgpu)
    if gpus:  # A node whose GPUs are all excluded must still publish one label, so that its old labels are removed.
        labels["gpu.count"] = 0
    gpus = [gpu for gpu in gpus if not is_excluded(gpu, settings)]
    if gpus:
        labels |= _node_labels([gpu.hardware for gpu in gpus], cliques, host, settings)
        labels |= _all_resource_labels(gpus, settings, counts_split_gpus)
    labels = {key: value for key, value in labels.items() if not key.endswith(".product") or value}
    return {_PREFIX + key: _sanitized(str(labels[key])) for key in sorted(labels) if len(key) <= _NAME_LENGTH}


def _node_labels(gpus: Sequence[Hardware], cliques: Collection[str], host: HostLabels, settings: Settings) -> Labels:
    described = [gpu for gpu in gpus if gpu.driver_version]  # Little may be known about a lost GPU.
    classes = {gpu.pci_class for gpu in described}
    labels: Labels = {
        "mps.capable": str(settings.sharing.mps and not any(gpu.mig_enabled for gpu in gpus)).lower(),
    }
    if host.machine_type is not None:
        labels["gpu.machine"] = host.machine_type
    if classes and 0 not in classes:
        labels["gpu.mode"] = _MODES.get(min(classes), "unknown") if len(classes) == 1 else "unknown"
    is_mig_capable = any(gpu.mig_capable or gpu.mig_enabled for gpu in gpus)
    if is_mig_capable or len(described) == len(gpus):
        labels["mig.capable"] = str(is_mig_capable).lower()
    if settings.mig_offering != "none":
        labels["mig.strategy"] = settings.mig_offering
    if len(set(cliques)) == 1:
        labels["gpu.clique"] = min(cliques)
    return labels


def _version_labels(gpu: Hardware) -> Labels:
    labels: Labels = {}
    if gpu.driver_version:
        major, minor, revision = [*gpu.driver_version.split("."), "", ""][:3]
        parts = {"major": major, "minor": minor}
        labels |= _prefixed("cuda.driver", parts | {"rev": revision})
        labels |= _prefixed("cuda.driver-version", parts | {"revision": revision, "full": gpu.driver_version})
    if gpu.cuda_version:
        parts = dict(zip(("major", "minor"), gpu.cuda_version.split("."), strict=True))
        labels |= _prefixed("cuda.runtime", parts) | _prefixed(
            "cuda.runtime-version", parts | {"full": gpu.cuda_version}
        )
    return labels


def _all_resource_labels(gpus: Sequence[KnownGpu], settings: Settings, counts_split_gpus: bool) -> Labels:
    assigned = assign(gpus, settings)
    split = [gpu.hardware for gpu in gpus if gpu.hardware.mig_enabled]
    # Prefer a GPU that is present, because a missing one may have an old driver version on record.
    labels = _version_labels(max(gpus, key=lambda gpu: (gpu.is_present, bool(gpu.hardware.driver_version))).hardware)
    described = _by_labelled_resource(assigned)
    if split:  # Any devices that are offered as nvidia.com/gpu overwrite these labels below.
        labels |= _labels_when_none_offered(split[0])
    elif assigned and GPU_RESOURCE not in described:  # Keep gpu.product after a rename, since pods select nodes by it.
        labels |= _labels_when_none_offered(_best_described(_most_common_kind(assigned)))
    for resource, devices in described.items():
        labels |= _prefixed(resource.removeprefix(_PREFIX), _resource_labels(devices, settings))

    is_uniform = len({mig.profile for gpu in split for mig in gpu.mig_devices}) == 1
    if (
        split
        and settings.mig_offering == "single"
        and not (is_uniform and all(gpu.hardware.mig_devices for gpu in gpus))
    ):
        invalid = {"product": f"{split[0].product_name} MIG INVALID", "count": 0, "replicas": 0, "memory": 0}
        labels = {
            key: value
            for key, value in labels.items()
            if not key.startswith(("gpu.engines", "gpu.slices", "gpu.multi"))
        }
        labels |= _prefixed("gpu", invalid | {"sharing-strategy": ""})
    elif split and settings.mig_offering == "mixed" and counts_split_gpus:
        whole = _most_common_kind(described.get(GPU_RESOURCE, []))
        product = (whole[0].gpu.hardware if whole else split[0]).product_name
        labels["gpu.count"] = len(whole) + sum(gpu.product_name == product for gpu in split)
    return labels


def _by_labelled_resource(assigned: Sequence[Assignment]) -> dict[str, list[Assignment]]:
    """Groups the devices by the resource name that their labels use.

    As in NVIDIA's labels, a resource that sharing renames as a whole keeps its original name.
    """
    grouped: dict[str, list[Assignment]] = {}
    for assignment in assigned:
        is_divided = any(other.name == assignment.name and other.resource != assignment.resource for other in assigned)
        grouped.setdefault(assignment.resource if is_divided else assignment.name, []).append(assignment)
    return grouped


def _labels_when_none_offered(gpu: Hardware) -> Labels:
    none = {"product": gpu.product_name, "count": 0, "replicas": 0, "sharing-strategy": "none"}
    return _prefixed("gpu", _model_labels(gpu) | none)


def _best_described(alike: Sequence[Assignment]) -> Hardware:
    """Picks the GPU to describe. It avoids a lost GPU, whose facts may be missing, and one in MIG mode."""
    return max(
        (assignment.gpu.hardware for assignment in alike), key=lambda gpu: (not gpu.mig_enabled, gpu.memory_bytes)
    )


def _resource_labels(assigned: Sequence[Assignment], settings: Settings) -> Labels:
    """Returns one resource's labels. If it mixes products, they describe the most common one."""
    alike = _most_common_kind(assigned)
    gpu = _best_described(alike)
    shared = max(alike, key=lambda assignment: assignment.replicas)
    words = [gpu.product_name]
    labels = _model_labels(gpu)
    if profile := alike[0].device.mig_profile:
        mig = next(mig for mig in alike[0].gpu.hardware.mig_devices if mig.uuid == alike[0].device.uuid)
        words += ["MIG", profile.replace("+", ".")]
        labels = _mig_labels(mig)
    elif gpu.mig_enabled:
        return labels | {"product": gpu.product_name, "count": len(alike), "replicas": 0, "sharing-strategy": "none"}
    if any(assignment.replicas and assignment.resource == assignment.name for assignment in alike):
        words.append("SHARED")
    method = "mps" if settings.sharing.mps else "time-slicing"
    strategy = method if shared.replicas else "none"
    return labels | {
        "product": gpu.product_name and " ".join(words),
        "count": len(alike),
        "replicas": shared.replicas or 1,
        "sharing-strategy": strategy,
    }


def _most_common_kind(assigned: Sequence[Assignment]) -> list[Assignment]:
    """Returns the devices with the most common product and MIG profile.

    A whole GPU in MIG mode is unusable, so it gets no vote. A tie goes to the first name, whatever the order of the
    input.
    """

    def kind(assignment: Assignment) -> tuple[str, str]:
        return assignment.gpu.hardware.product_name, assignment.device.mig_profile

    counts = Counter(map(kind, assigned))
    votes = Counter(
        kind(assignment)
        for assignment in assigned
        if assignment.device.mig_profile or not assignment.gpu.hardware.mig_enabled
    )
    chosen = min(counts, key=lambda key: (not key[0], -votes[key], -counts[key], key), default=None)
    return [assignment for assignment in assigned if kind(assignment) == chosen]


def _model_labels(gpu: Hardware) -> Labels:
    labels: Labels = {"memory": gpu.memory_bytes // 2**20} if gpu.memory_bytes else {}
    major, minor = map(int, (gpu.compute_capability or "0.0").split("."))
    if major:
        reached = [family for first, family in _FAMILIES.items() if (major, 0) <= first <= (major, minor)]
        labels |= {"family": reached[-1] if reached else "undefined", "compute.major": major, "compute.minor": minor}
    return labels


def _mig_labels(mig: MigDevice) -> Labels:
    engines = {"copy": mig.copy_engines, "decoder": mig.decoders, "encoder": mig.encoders}
    labels = _prefixed("engines", engines | {"jpeg": mig.jpeg_engines, "ofa": mig.ofa_engines})
    if slices := re.match(r"(?:([0-9]+)c\.)?([0-9]+)g\.", mig.profile):
        labels |= {"slices.ci": slices[1] or slices[2], "slices.gi": slices[2]}
    return labels | {"memory": mig.memory_bytes // 2**20, "multiprocessors": mig.multiprocessors}


def _prefixed(prefix: str, labels: Mapping[str, object]) -> Labels:
    return {f"{prefix}.{key}": value for key, value in labels.items()}


def _sanitized(text: str) -> str:
    """Makes a valid label value. It drops illegal characters as NVIDIA's does, then trims and shortens the rest."""
    return label_value(" ".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split()))
