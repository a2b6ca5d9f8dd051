"""Builds the `kubernetes` package's models from the API server's JSON.

The package's own `from_dict` refuses real objects that lack a field which the schema calls required, such as a CSINode
with no drivers. One such object would then break a whole informer, so nothing is validated here.
"""

import functools
import typing
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

T = TypeVar("T")
Build = Callable[[Any], Any]


def build_model(model: type[T], document: dict[str, Any]) -> T:
    """Returns an instance of the model. Fields of a newer Kubernetes, which the model lacks, are dropped."""
    cls: Any = model
    fields = _fields_of(cls)
    values = {}
    for key, value in document.items():
        if key in fields and value is not None:
            name, build = fields[key]
            values[name] = build(value)
    built: T = _empty(cls).model_copy(update=values)
    return built


@functools.cache
def _empty(model: Any) -> Any:
    return model.model_construct(**dict.fromkeys(model.model_fields), _fields_set=set())


@functools.cache
def _fields_of(model: Any) -> dict[str, tuple[str, Build]]:
    """Maps each JSON key to its field's name, and to the function that builds its value."""
    fields = model.model_fields.items()
    return {field.serialization_alias or name: (name, _builder_of(field.annotation)) for name, field in fields}


def _builder_of(annotation: Any) -> Build:
    if annotation is datetime:
        return datetime.fromisoformat
    if hasattr(annotation, "model_fields"):
        return functools.partial(build_model, annotation)
    origin = typing.get_origin(annotation)
    parts = [part for part in typing.get_args(annotation) if part is not type(None)]
    if origin is list:
        build_item = _builder_of(parts[0])
        return lambda items: [build_item(item) for item in items]
    if origin is dict:
        build_value = _builder_of(parts[1])
        return lambda mapping: {key: build_value(value) for key, value in mapping.items()}
    if len(parts) == 1:  # It is optional.
        return _builder_of(parts[0])
    return lambda value: value
