"""Reads the descriptors of users' mirrored kinds from their definitions, where device-codegen has put them."""

from google.protobuf import json_format

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.mirrors import DEFINITIONS_PATH, DESCRIPTORS, MIRRORED_LABEL
from deviceapi.wire.device_v1alpha1 import KindSets


async def list_kinds(cluster: Cluster, timeout: float | None) -> KindSets:
    kinds = KindSets()
    for definition in (await cluster.get(DEFINITIONS_PATH, {"labelSelector": MIRRORED_LABEL}, timeout))["items"]:
        metadata = definition["metadata"]
        try:
            json_format.Parse(metadata["annotations"][DESCRIPTORS], kinds.sets.add(), ignore_unknown_fields=True)
        except (KeyError, json_format.ParseError):
            raise Invalid(
                f"the annotation {DESCRIPTORS} of the definition {metadata['name']} cannot be read; "
                "apply what device-codegen wrote again"
            ) from None
    return kinds
