"""Writes the chart's manifests from YAML that has placeholders for what the .proto files say.

- The key `$message: FULL.NAME` stands for that message's OpenAPI schema.
- An item of a list that has `$mirrored` in it is repeated with the plural of each mirrored kind.
- A file of custom resource definitions gains one for each mirrored kind that it does not define itself.
"""

from pathlib import Path
from typing import Any

import yaml

from deviceapi_codegen.errors import GeneratorError
from deviceapi_codegen.kinds import Kind
from deviceapi_codegen.messages import Schema
from deviceapi_codegen.mirrors import DEFINITION, definition_of
from deviceapi_codegen.openapi import PLAIN_TYPES, schema_of


def manifests_from(source: Path, header: str, schema: Schema, mirrored: list[Kind]) -> str:
    def repeated(item: Any) -> list[Any]:
        if isinstance(item, str) and "$mirrored" in item:
            return [item.replace("$mirrored", kind.plural.lower()) for kind in mirrored]
        return [expanded(item)]

    def expanded(value: Any) -> Any:
        if isinstance(value, list):
            return [each for item in value for each in repeated(item)]
        if not isinstance(value, dict):
            return value
        given = {key: expanded(each) for key, each in value.items() if key != "$message"}
        if "$message" not in value:
            return given
        message = schema.messages.get(f".{value['$message']}")
        if message is None:
            raise GeneratorError(f"{source}: there is no message {value['$message']}")
        return _merged(schema_of(message, PLAIN_TYPES), given)

    documents = list(map(expanded, yaml.safe_load_all(source.read_bytes())))
    if defined := {document["spec"]["names"]["kind"] for document in documents if document["kind"] == DEFINITION}:
        documents += [definition_of(kind, schema) for kind in mirrored if kind.name not in defined]
    return f"# {header} Its source is {source.as_posix()}.\n{yaml.safe_dump_all(documents, sort_keys=False, width=120)}"


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}
