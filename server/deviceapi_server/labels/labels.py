"""The one function that makes a node's labels."""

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
# By compute capability. Of one major version's, the last that has been reached counts.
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
    """Each is legal, and the same node always gets the same.

    With `counts_split_gpus`, `gpu.count` is NVIDIA's: it includes GPUs that are offered only as MIG devices.
    """
    labels: Labels = dict(host.vgpu)
    if gpus:  # So that a node whose GPUs are all excluded has some label, and its others go.
        labels["gpu.count"] = 0
    if gpus := [gpu for gpu in gpus if not is_excluded(gpu, settings)]:
        labels |= _of_the_node([gpu.hardware for gpu in gpus], cliques, host, settings)
        labels |= _of_the_resources(gpus, settings, counts_split_gpus)
    return {_PREFIX + key: _legal(str(labels[key])) for key in sorted(labels) if len(key) <= _NAME_LENGTH}


def _of_the_node(gpus: Sequence[Hardware], cliques: Collection[str], host: HostLabels, settings: Settings) -> Labels:
    described = [gpu for gpu in gpus if gpu.driver_version]  # Of a lost GPU, little may be known.
    classes = {gpu.pci_class for gpu in described}
    labels: Labels = {
        "gpu.machine": host.machine_type,
        "gpu.mode": _MODES.get(min(classes), "unknown") if len(classes) == 1 else "unknown",
        "mig.capable": str(any(gpu.mig_capable or gpu.mig_enabled for gpu in gpus)).lower(),
        "mps.capable": str(settings.sharing.mps and not any(gpu.mig_enabled for gpu in gpus)).lower(),
    }
    if settings.mig_offering != "none":
        labels["mig.strategy"] = settings.mig_offering
    if len(set(cliques)) == 1:
        labels["gpu.clique"] = min(cliques)
    return labels


def _versions(gpu: Hardware) -> Labels:
    labels: Labels = {}
    if gpu.driver_version:
        major, minor, revision = [*gpu.driver_version.split("."), "", ""][:3]
        parts = {"major": major, "minor": minor}
        labels |= _under("cuda.driver", parts | {"rev": revision})
        labels |= _under("cuda.driver-version", parts | {"revision": revision, "full": gpu.driver_version})
    if gpu.cuda_version:
        parts = dict(zip(("major", "minor"), gpu.cuda_version.split("."), strict=True))
        labels |= _under("cuda.runtime", parts) | _under("cuda.runtime-version", parts | {"full": gpu.cuda_version})
    return labels


def _of_the_resources(gpus: Sequence[KnownGpu], settings: Settings, counts_split_gpus: bool) -> Labels:
    assigned = assign(gpus, settings)
    split = [gpu.hardware for gpu in gpus if gpu.hardware.mig_enabled]
    # One that is present has today's driver.
    labels = _versions(max(gpus, key=lambda gpu: (gpu.is_present, bool(gpu.hardware.driver_version))).hardware)
    described = _by_labelled_resource(assigned)
    if split:  # Whatever else is offered as nvidia.com/gpu speaks over this.
        labels |= _of_none_offered(split[0])
    elif assigned and GPU_RESOURCE not in described:  # Pods go on selecting nodes by gpu.product.
        labels |= _of_none_offered(_best_known(_commonest(assigned)))
    for resource, devices in described.items():
        labels |= _under(resource.removeprefix(_PREFIX), _of_a_resource(devices, settings))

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
        labels |= _under("gpu", invalid | {"sharing-strategy": ""})
    elif split and settings.mig_offering == "mixed" and counts_split_gpus:
        whole = _commonest(described.get(GPU_RESOURCE, []))
        product = (whole[0].gpu.hardware if whole else split[0]).product_name
        labels["gpu.count"] = len(whole) + sum(gpu.product_name == product for gpu in split)
    return labels


def _by_labelled_resource(assigned: Sequence[Assignment]) -> dict[str, list[Assignment]]:
    """As NVIDIA's, a resource that sharing renames as a whole keeps the labels of its first name."""
    grouped: dict[str, list[Assignment]] = {}
    for each in assigned:
        is_divided = any(other.name == each.name and other.resource != each.resource for other in assigned)
        grouped.setdefault(each.resource if is_divided else each.name, []).append(each)
    return grouped


def _of_none_offered(gpu: Hardware) -> Labels:
    none = {"product": gpu.product_name, "count": 0, "replicas": 0, "sharing-strategy": "none"}
    return _under("gpu", _of_the_model(gpu) | none)


def _best_known(alike: Sequence[Assignment]) -> Hardware:
    """A GPU that is lost may have no facts, and one in MIG mode is of no use whole."""
    return max((each.gpu.hardware for each in alike), key=lambda gpu: (not gpu.mig_enabled, gpu.memory_bytes))


def _of_a_resource(assigned: Sequence[Assignment], settings: Settings) -> Labels:
    """Of several products, the labels describe the commonest."""
    alike = _commonest(assigned)
    gpu = _best_known(alike)
    shared = max(alike, key=lambda each: each.replicas)
    words = [gpu.product_name]
    labels = _of_the_model(gpu)
    if profile := alike[0].device.mig_profile:
        mig = next(mig for mig in alike[0].gpu.hardware.mig_devices if mig.uuid == alike[0].device.uuid)
        words += ["MIG", profile.replace("+", ".")]
        labels = _of_a_mig_device(mig)
    elif gpu.mig_enabled:
        return labels | {"product": gpu.product_name, "count": len(alike), "replicas": 0, "sharing-strategy": "none"}
    if any(each.replicas and each.resource == each.name for each in alike):
        words.append("SHARED")
    strategy = "none" if not shared.replicas else "mps" if settings.sharing.mps else "time-slicing"
    return labels | {
        "product": " ".join(words),
        "count": len(alike),
        "replicas": shared.replicas or 1,
        "sharing-strategy": strategy,
    }


def _commonest(assigned: Sequence[Assignment]) -> list[Assignment]:
    """A GPU in MIG mode is of no use whole, and has no vote. A tie goes to the first by name, in any order."""

    def kind(each: Assignment) -> tuple[str, str]:
        return each.gpu.hardware.product_name, each.device.mig_profile

    counts = Counter(map(kind, assigned))
    votes = Counter(kind(each) for each in assigned if each.device.mig_profile or not each.gpu.hardware.mig_enabled)
    chosen = min(counts, key=lambda each: (not each[0], -votes[each], -counts[each], each), default=None)
    return [each for each in assigned if kind(each) == chosen]


def _of_the_model(gpu: Hardware) -> Labels:
    labels: Labels = {"memory": gpu.memory_bytes // 2**20} if gpu.memory_bytes else {}
    major, minor = map(int, (gpu.compute_capability or "0.0").split("."))
    if major:
        reached = [family for first, family in _FAMILIES.items() if (major, 0) <= first <= (major, minor)]
        labels |= {"family": reached[-1] if reached else "undefined", "compute.major": major, "compute.minor": minor}
    return labels


def _of_a_mig_device(mig: MigDevice) -> Labels:
    engines = {"copy": mig.copy_engines, "decoder": mig.decoders, "encoder": mig.encoders}
    labels = _under("engines", engines | {"jpeg": mig.jpeg_engines, "ofa": mig.ofa_engines})
    if slices := re.match(r"(?:([0-9]+)c\.)?([0-9]+)g\.", mig.profile):
        labels |= {"slices.ci": slices[1] or slices[2], "slices.gi": slices[2]}
    return labels | {"memory": mig.memory_bytes // 2**20, "multiprocessors": mig.multiprocessors}


def _under(prefix: str, labels: Mapping[str, object]) -> Labels:
    return {f"{prefix}.{key}": value for key, value in labels.items()}


def _legal(text: str) -> str:
    """As NVIDIA's, other characters are dropped. Beyond that, its ends are trimmed, and a long one is shortened."""
    return label_value(" ".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split()))
