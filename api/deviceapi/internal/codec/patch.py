"""Merge patches (RFC 7386) and JSON patches (RFC 6902), applied to wire messages."""

import contextlib
import copy
import json
from typing import Any

import jsonpatch
import jsonpointer
from google.protobuf.descriptor import Descriptor

from deviceapi.errors import Conflict, Invalid
from deviceapi.internal.codec.descriptors import is_repeated, is_time
from deviceapi.internal.codec.json import from_json, to_json
from deviceapi.internal.runtime.text import quote
from deviceapi.runtime import Kind

MAX_PATCH_BYTES = 256 * 1024
MAX_PATCH_DEPTH = 32
MAX_PATCH_OPERATIONS = 256
# The time to apply a patch depends on its number of values, not on its size.
MAX_PATCH_VALUES = 10_000


class Patch:
    """This is a parsed patch of either type. The constructor raises Invalid if it is malformed or past a limit."""

    def __init__(self, text: str) -> None:
        size = len(text.encode())
        if size > MAX_PATCH_BYTES:
            raise Invalid(f"the patch has {size} bytes; the limit is {MAX_PATCH_BYTES}")
        try:
            self._body = json.loads(text)
        except RecursionError:
            raise _too_deep() from None
        except ValueError as error:
            raise Invalid(f"the patch is not JSON: {error}") from None
        self._values = _count_values(self._body)
        if not isinstance(self._body, dict | list):
            raise Invalid("the patch must be an object (a merge patch) or an array (a JSON patch)")
        self.is_merge = isinstance(self._body, dict)
        if not self.is_merge and len(self._body) > MAX_PATCH_OPERATIONS:
            raise Invalid(f"the patch has {len(self._body)} operations; the limit is {MAX_PATCH_OPERATIONS}")

    @property
    def is_conditional(self) -> bool:
        """Whether the patch has a `test` operation or a resource version, and so its writer has read the object."""
        if self.is_merge:
            metadata = self._body.get("metadata")
            return isinstance(metadata, dict) and bool(metadata.get("resourceVersion"))
        return any(isinstance(operation, dict) and operation.get("op") == "test" for operation in self._body)

    def apply(self, kind: Kind, current: Any) -> Any:
        """Returns a patched copy of `current`."""
        document = to_json(kind, current)
        # Empty maps and lists are not on the wire, but a patch must be able to add to them.
        for key in ("labels", "annotations"):
            document["metadata"].setdefault(key, {})
        if kind.has_conditions:
            document.setdefault("status", {}).setdefault("conditions", [])
        before = copy.deepcopy(document)
        after = merge(document, self._body) if self.is_merge else self._apply_operations(document)
        _drop_unchanged(current.DESCRIPTOR, before, after)
        unpatched = from_json(kind, before)
        patched = from_json(kind, after)
        result = kind.message()
        result.CopyFrom(current)
        _carry_changes(unpatched, patched, result)
        return result

    def _apply_operations(self, document: Any) -> Any:
        values = self._values
        copied_bytes = 0
        for number, operation in enumerate(self._body, 1):
            where = f"operation {number} of the patch"
            # Each copy can double the document, and each move can deepen it.
            moved = _moved_by(operation, document)
            if moved is not None:
                values = _count_values(moved, values, depth=str(operation.get("path")).count("/"))
                copied_bytes += len(json.dumps(moved))
                if copied_bytes > 2 * MAX_PATCH_BYTES:
                    raise Invalid(f"{where} copies or moves past the limit of {2 * MAX_PATCH_BYTES} bytes of JSON")
            try:
                # Pass the operation as text, so that the document never shares a value with the patch.
                document = jsonpatch.apply_patch(document, json.dumps([operation]), in_place=True)
            except jsonpatch.JsonPatchTestFailed:
                raise Conflict(f"{where}, a test of {quote(operation['path'])}, failed") from None
            except (
                jsonpatch.JsonPatchException,
                jsonpointer.JsonPointerException,
                TypeError,
                ValueError,
                LookupError,
            ) as error:
                raise Invalid(f"{where} cannot be applied: {quote(str(error))}") from None
        return document


def merge(target: Any, patch: Any) -> Any:
    """Applies a merge patch to JSON values. The result shares its unchanged parts with `target`."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value)
    return merged


def _drop_unchanged(message: Descriptor, before: Any, after: Any) -> None:
    """Removes equal fields from both documents, because parsing a long string holds the GIL, even on a thread."""
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return
    for field in message.fields:
        key = field.json_name
        # The parser must see a field that can clash with another: a oneof's member, or one given in both spellings.
        may_clash = field.containing_oneof or (field.name != key and field.name in after)
        if may_clash or key not in before or key not in after:
            continue
        if json.dumps(before[key]) == json.dumps(after[key]):  # To Python, true equals 1.
            del before[key], after[key]
        elif field.message_type and not is_repeated(field):
            _drop_unchanged(field.message_type, before[key], after[key])


def _carry_changes(before: Any, after: Any, result: Any) -> None:
    """Copies over only the fields that changed, so that `result` keeps the unknown fields that JSON cannot hold."""
    changed = []
    for field in result.DESCRIPTOR.fields:
        name = field.name
        was_set, is_set = (field.has_presence and each.HasField(name) for each in (before, after))
        if getattr(before, name) == getattr(after, name) and was_set == is_set:
            continue
        if was_set and is_set and field.message_type and not is_time(field.message_type):
            _carry_changes(getattr(before, name), getattr(after, name), getattr(result, name))
        else:
            result.ClearField(name)
            changed.append(field)
    for field, value in after.ListFields():
        if field in changed:
            result.MergeFrom(type(result)(**{field.name: value}))


def _moved_by(operation: Any, document: Any) -> Any | None:
    """Returns the value that a copy or move takes. A malformed operation gives None, and fails when it is applied."""
    if isinstance(operation, dict) and operation.get("op") in ("copy", "move"):
        with contextlib.suppress(jsonpointer.JsonPointerException, TypeError, LookupError):
            found = jsonpointer.resolve_pointer(document, operation["from"])
            return None if isinstance(found, jsonpointer.EndOfList) else found
    return None


def _count_values(value: Any, so_far: int = 0, depth: int = 0) -> int:
    """Returns `so_far` plus the number of values in `value`, which lies at `depth`. Raises Invalid past a limit."""
    level = [value]
    for _ in range(depth, MAX_PATCH_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        so_far += sum(map(len, containers))
        if so_far > MAX_PATCH_VALUES:
            raise Invalid(f"the patch holds, copies and moves more than the limit of {MAX_PATCH_VALUES} values")
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return so_far
    raise _too_deep()


def _too_deep() -> Invalid:
    return Invalid(f"the patch nests deeper than the limit of {MAX_PATCH_DEPTH} levels")
