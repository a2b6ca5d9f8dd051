"""Maps between Pods and the Gpus that they hold."""

import contextlib
from collections.abc import Iterator

from deviceapi.internal.cluster.evictions import STATIC_POD, is_holder
from deviceapi.internal.runtime.arguments import check_type, wrong_type
from deviceapi.keys import ObjectKey
from deviceapi.v1alpha1 import Gpu
from deviceapi_client._informers.informer import Informer
from deviceapi_client._kubernetes.kinds import KubernetesObject

_INDEX = "deviceapi/holders"


def pods_on(gpu: Gpu) -> list[ObjectKey]:
    """Returns the keys of the pods that the kubelet names as the GPU's holders."""
    check_type("gpu", gpu, Gpu, "a Gpu")
    return list(dict.fromkeys(ObjectKey(held.pod, held.namespace) for held in gpu.status.allocations if held.pod))


class GpusOfPods:
    """A function from a Pod to the Gpus that it holds, and that an earlier pod of its name does not."""

    def __init__(self, gpus: Informer[Gpu]) -> None:
        self._gpus = gpus
        with contextlib.suppress(ValueError):  # The informer has it already.
            gpus.add_indexer(_INDEX, _holders_of)

    def __call__(self, pod: KubernetesObject) -> list[Gpu]:
        if not hasattr(pod, "openapi_types"):
            raise wrong_type("pod", pod, "a V1Pod")
        if not self._gpus.has_synced:
            raise RuntimeError(
                "gpus_of reads the informer of Gpus, which has not synced; watch Gpus, or name gpus_of at import"
            )
        metadata = pod.metadata
        document = {
            "name": metadata.name,
            "namespace": metadata.namespace,
            "uid": metadata.uid,
            "annotations": metadata.annotations or {},
            "creationTimestamp": metadata.creation_timestamp.isoformat(),
        }
        identities = (f"{metadata.namespace}/{metadata.name}", metadata.uid, document["annotations"].get(STATIC_POD))
        found = (gpu for identity in identities if identity for gpu in self._gpus.lister.by_index(_INDEX, identity))
        held = {gpu.key: gpu for gpu in found if any(is_holder(document, each) for each in gpu.status.allocations)}
        return [held[key] for key in sorted(held)]


def _holders_of(gpu: Gpu) -> Iterator[str]:
    return (held.pod_uid or f"{held.namespace}/{held.pod}" for held in gpu.status.allocations)
