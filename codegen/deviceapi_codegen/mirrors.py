"""Writes the custom resource definition of a kind that is marked `+genclient:mirrored`.

`deviceapi.internal.fleet.mirrors` describes the objects that agents then write.
"""

from deviceapi_codegen.kinds import Kind
from deviceapi_codegen.messages import Schema
from deviceapi_codegen.openapi import ALL_TYPES, Json, described, schema_of

DEFINITION = "CustomResourceDefinition"

_SELECTABLE = (".spec.nodeName", ".status.summary.ready")


def definition_of(kind: Kind, schema: Schema, descriptors: str = "") -> Json:
    """Returns the definition. With the package's `descriptors` in it, a client needs no generated code."""
    plural = kind.plural.lower()
    metadata: Json = {"name": f"{plural}.{kind.group}"}
    if descriptors:
        metadata["labels"] = {"device.nvidia.com/mirrored": "true"}
        metadata["annotations"] = {"device.nvidia.com/descriptors": descriptors}
    version = {
        "name": kind.version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": _columns(kind),
        "selectableFields": [{"jsonPath": path} for path in _SELECTABLE],
        "schema": {"openAPIV3Schema": _schema(kind, schema)},
    }
    # A node's namespaces need not exist in the cluster, so even a namespaced kind's mirrors have none.
    names = {"kind": kind.name, "plural": plural, "singular": kind.name.lower()}
    spec = {"group": kind.group, "scope": "Cluster", "names": names, "versions": [version]}
    return {"apiVersion": "apiextensions.k8s.io/v1", "kind": DEFINITION, "metadata": metadata, "spec": spec}


def _columns(kind: Kind) -> list[Json]:
    """The API server prints a value of any type in a column of strings."""
    paths = {"Node": ".spec.nodeName", **kind.columns}
    paths |= {"Ready": ".status.summary.ready", "Reason": ".status.summary.reason"}
    columns: list[Json] = [{"name": name, "type": "string", "jsonPath": path} for name, path in paths.items()]
    original = r".metadata.annotations.device\.nvidia\.com/name"
    return [*columns, {"name": "Name on node", "type": "string", "jsonPath": original, "priority": 1}]


def _schema(kind: Kind, schema: Schema) -> Json:
    message = schema.messages[f".{kind.package}.{kind.name}"]
    own = schema_of(message, ALL_TYPES)["properties"]
    spec, status = (own.get(part, {"type": "object", "properties": {}}) for part in ("spec", "status"))
    spec["required"] = ["nodeName"]
    spec["properties"]["nodeName"] = {"type": "string", "maxLength": 253, "description": "The node that has it."}
    summary = {name: {"type": "string"} for name in ("ready", "reason", "leaseNamespace")}
    status["properties"]["summary"] = described(
        {"type": "object", "properties": summary}, ["For columns and selectors."]
    )
    # The admission policy goes by spec.nodeName. This rule ties that to the name, which cannot change.
    start = "self.metadata.name.indexOf('.') + 1" if kind.namespaced else "0"
    rule = {
        "rule": f"self.metadata.name.substring({start}, self.metadata.name.lastIndexOf('.')) == self.spec.nodeName",
        "message": f"the name must be {'NAMESPACE.' if kind.namespaced else ''}NODE.NAME, with no dot in NAME",
    }
    root = {"type": "object", "required": ["spec"], "x-kubernetes-validations": [rule]}
    return described(root, message.comment) | {"properties": {"spec": spec, "status": status}}
