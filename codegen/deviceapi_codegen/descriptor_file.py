"""Writes the file from which `--kind-descriptors` serves a package's kinds: a KindSet of discovery.proto, as JSON."""

import base64
import json

from deviceapi_codegen.compiler import SourceFile
from deviceapi_codegen.kinds import Kind


def descriptor_file(header: str, kinds: list[Kind], files: list[SourceFile]) -> str:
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
        }
        for kind in kinds
    ]
    encoded = [base64.b64encode(file.serialized()).decode() for file in files]
    return json.dumps({"comment": header, "kinds": described, "files": encoded}, indent=2) + "\n"
