"""Reading and editing an object's conditions in memory. To change one on the server, use a client's `set_condition`."""

import copy
from datetime import UTC, datetime
from typing import Protocol

from deviceapi.internal.runtime.arguments import check_text
from deviceapi.v1alpha1 import Condition

__all__ = ["find_condition", "is_condition_false", "is_condition_true", "remove_condition", "set_condition"]


class _Status(Protocol):
    conditions: list[Condition]


class HasConditions(Protocol):
    @property
    def status(self) -> _Status: ...


def find_condition(obj: HasConditions, type: str) -> Condition | None:
    """Returns the object's condition of that type, or None."""
    check_text("type", type)
    return next((condition for condition in obj.status.conditions if condition.type == type), None)


def is_condition_true(obj: HasConditions, type: str) -> bool:
    """Returns whether the condition is present and True. An absent or Unknown one is neither true nor false."""
    condition = find_condition(obj, type)
    return condition is not None and condition.status == "True"


def is_condition_false(obj: HasConditions, type: str) -> bool:
    """Returns whether the condition is present and False."""
    condition = find_condition(obj, type)
    return condition is not None and condition.status == "False"


def set_condition(obj: HasConditions, condition: Condition) -> bool:
    """Adds or replaces the condition, keeping its transition time if the status stays. Returns whether it changed."""
    new = copy.deepcopy(condition)
    old = find_condition(obj, condition.type)
    if old is not None and old.status == new.status:
        new.last_transition_time = old.last_transition_time
    elif new.last_transition_time is None:
        new.last_transition_time = datetime.now(UTC)
    if old is not None and not new.writer:
        new.writer = old.writer  # The server fills in the writer, so leaving it out is not a change.
    if old is None:
        obj.status.conditions.append(new)
    else:
        obj.status.conditions[obj.status.conditions.index(old)] = new
    return new != old


def remove_condition(obj: HasConditions, type: str) -> bool:
    """Removes the condition of that type. Returns whether there was one."""
    condition = find_condition(obj, type)
    if condition is not None:
        obj.status.conditions.remove(condition)
    return condition is not None
