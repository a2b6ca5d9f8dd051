"""Describes a package's kinds for programs that lack its code, as the JSON of a KindSet of discovery.proto."""

import base64
from typing import Any

from deviceapi_codegen.compiler import SourceFile
from deviceapi_codegen.kinds import Kind


def kind_set(kinds: list[Kind], files: list[SourceFile]) -> dict[str, Any]:
    described = [
        {
            "group": kind.group,
            "version": kind.version,
            "message": f"{kind.package}.{kind.name}",
            "plural": kind.plural.lower(),
            "namespaced": kind.namespaced,
            "service": f"{kind.package}.{kind.name}Service",
            "rpcs": {rpc.verb: rpc.name for rpc in kind.rpcs},
            "field": kind.field,
            **({"mirrored": True} if kind.mirrored else {}),
            **({"columns": _columns(kind)} if kind.columns else {}),
        }
        for kind in kinds
    ]
    return {"kinds": described, "files": [base64.b64encode(file.serialized()).decode() for file in files]}


def _columns(kind: Kind) -> list[dict[str, str]]:
    return [{"heading": heading, "jsonPath": path} for heading, path in kind.columns.items()]
