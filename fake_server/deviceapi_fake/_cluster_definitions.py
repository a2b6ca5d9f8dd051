"""The kinds that the fake cluster serves: the built-in ones, and those that it has a definition for."""

from collections.abc import Iterable

from google.protobuf import json_format

from deviceapi.internal.codec.built_in_kinds import BUILT_IN_KINDS
from deviceapi.internal.codec.kind_sets import describe_kinds
from deviceapi.internal.fleet.mirrors import DESCRIPTORS, MIRRORED_LABEL
from deviceapi.runtime import Kind
from deviceapi_client._kubernetes.kinds import GROUPS, KubernetesKind
from deviceapi_fake._cluster_store import ClusterStore, Key

_DEFINITIONS = "customresourcedefinitions"
_BUILT_IN = {
    *((group, KubernetesKind(name, "", namespaced=False).plural) for name, group in GROUPS.items()),
    *((cls._kind.group, cls._kind.plural) for cls in BUILT_IN_KINDS if cls._kind.mirrored),
    ("authentication.k8s.io", "selfsubjectreviews"),
    ("events.k8s.io", "events"),
}


def stored_plural(store: ClusterStore, group: str, plural: str) -> str | None:
    """Returns the `Key.plural` of a kind's objects, or None if the cluster has no such kind."""
    if (group, plural) in _BUILT_IN:
        return plural
    name = f"{plural}.{group}"
    return name if Key(_DEFINITIONS, "", name) in store.objects else None


def define_kinds(store: ClusterStore, kinds: Iterable[Kind]) -> None:
    """Creates or updates the definition of each user's mirrored kind, with only what a client reads of it."""
    for name, kind in {f"{kind.plural}.{kind.group}": kind for kind in kinds if kind.mirrored}.items():
        for described in describe_kinds([kind]).sets:
            key = Key(_DEFINITIONS, "", name)
            annotations = {DESCRIPTORS: json_format.MessageToJson(described, sort_keys=True)}
            definition = {"metadata": {"name": name, "labels": {MIRRORED_LABEL: "true"}, "annotations": annotations}}
            if key in store.objects:
                store.patch(key, definition, of_status=False)
            else:
                store.create(key, definition)
