"""Filters for a controller's changes.

A predicate gets the old and the new object. The old is None for an addition, and the new for a deletion. The
predicates here pass every addition and deletion, and filter only updates.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from deviceapi.conditions import find_condition
from deviceapi.internal.runtime.arguments import check_plain_function, check_text

__all__ = ["Predicate", "changed", "condition_changed", "generation_changed", "labels_changed"]

T = TypeVar("T")

Predicate: TypeAlias = Callable[[T | None, T | None], bool]


def changed(part: Callable[[T], object]) -> Predicate[T]:
    """Passes an update in which `part(obj)` changed, as in `changed(lambda gpu: gpu.status.xids)`."""
    check_plain_function("part", part, "obj")
    return lambda old, new: old is None or new is None or part(old) != part(new)


def generation_changed(old: Any, new: Any) -> bool:
    """Passes an update of the spec."""
    return old is None or new is None or bool(old.metadata.generation != new.metadata.generation)


def labels_changed(old: Any, new: Any) -> bool:
    """Passes an update of the labels."""
    return old is None or new is None or bool(old.metadata.labels != new.metadata.labels)


def condition_changed(*types: str) -> Predicate[Any]:
    """Passes an update in which one of these conditions was added or removed, or changed its status."""
    for type in types:
        check_text("each of types", type)

    def statuses(obj: Any) -> list[str | None]:
        found = (find_condition(obj, type) for type in types)
        return [None if condition is None else condition.status for condition in found]

    return changed(statuses)
