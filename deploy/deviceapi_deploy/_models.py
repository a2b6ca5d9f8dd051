"""Reads users' YAML into pydantic models, with readable errors, and writes models back as manifests."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from deviceapi.errors import Invalid
from deviceapi.internal.codec.documents import read_documents
from deviceapi.internal.runtime.text import quote

M = TypeVar("M", bound=BaseModel)

GPU_CLUSTER_ADVICE = "the chart takes a GPUCluster as its values: helm install NAME deploy/chart -f FILE"
_MAX_PROBLEMS = 10


def read_object(source: str, kind: str, on_duplicate_key: Callable[[str], None] | None = None) -> dict[str, Any]:
    """Returns the one object of that kind in a file, whatever other documents and Lists surround it."""
    objects = list(_flatten(read_documents(source, on_duplicate_key)))
    found = [each for each in objects if each.get("kind") == kind]
    name = "standard input" if source == "-" else source
    if len(found) > 1:
        raise Invalid(f"{name} holds {len(found)} objects of kind {kind}; keep one")
    if not found and kind == "ClusterPolicy" and any(each.get("kind") == "GPUCluster" for each in objects):
        raise Invalid(f"{name} holds a GPUCluster, and no ClusterPolicy; {GPU_CLUSTER_ADVICE}")
    if not found:
        others = ", ".join(sorted({quote(str(each["kind"])) for each in objects if "kind" in each}))
        raise Invalid(
            f"{name} holds no object with 'kind: {kind}'{others and f', only {others}'}; "
            f"give what 'kubectl get {kind.lower()} -o yaml' prints"
        )
    return found[0]


def _flatten(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, list):
            yield from _flatten(document)
        elif isinstance(document, dict) and isinstance(document.get("items"), list):
            yield from _flatten(document["items"])
        elif isinstance(document, dict):
            yield document


def validate(model: type[M], document: Mapping[str, Any], kind: str) -> M:
    """Raises `Invalid` with the path of each field that is wrong."""
    try:
        return model.model_validate(_as_stored(document))
    except ValidationError as error:
        problems = [f"{_path(each['loc'])}: {_explain(each)}" for each in error.errors()[:_MAX_PROBLEMS]]
        raise Invalid(f"the {kind}'s {'; '.join(problems)}") from None


def _as_stored(value: Any, key: object = None) -> Any:
    """Normalizes a document as the API server would: it drops nulls, and turns quantities into strings."""
    if isinstance(value, list):
        return [_as_stored(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        name: str(item) if key in ("limits", "requests") and type(item) in (int, float) else _as_stored(item, name)
        for name, item in value.items()
        if item is not None
    }


def _path(steps: tuple[int | str, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")


def _explain(error: Mapping[str, Any]) -> str:
    given = error["input"]
    match error["type"]:
        case "missing":
            return "is missing"
        case "extra_forbidden":
            return "is not a known field"
        case "value_error":
            return str(error["ctx"]["error"])
        case "string_type" if not isinstance(given, list | dict):
            return f"must be text, but YAML read it as {given}; put it in quotes"
        case "model_type" | "dict_type":
            rule = "must be a mapping"
        case _:
            rule = error["msg"].replace("Input should", "must")
    return f"{rule}, not {quote(str(given))}"


def to_manifest(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
