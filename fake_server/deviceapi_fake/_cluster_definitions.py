"""Gives the fake cluster what a client reads of the definitions that an operator would apply."""

from collections.abc import Iterable

from google.protobuf import json_format

from deviceapi.internal.codec.kind_sets import describe_kinds
from deviceapi.internal.fleet.mirrors import DESCRIPTORS, MIRRORED_LABEL
from deviceapi.runtime import Kind
from deviceapi_fake._cluster_store import ClusterStore, Key


def define_kinds(store: ClusterStore, kinds: Iterable[Kind]) -> None:
    """Creates or updates the definition of each user's mirrored kind."""
    for name, kind in {f"{kind.plural}.{kind.group}": kind for kind in kinds if kind.mirrored}.items():
        for described in describe_kinds([kind]).sets:
            key = Key("customresourcedefinitions", "", name)
            annotations = {DESCRIPTORS: json_format.MessageToJson(described, sort_keys=True)}
            definition = {"metadata": {"name": name, "labels": {MIRRORED_LABEL: "true"}, "annotations": annotations}}
            if key in store.objects:
                store.patch(key, definition, of_status=False)
            else:
                store.create(key, definition)
