"""Checks of the arguments that users pass, so that a slip fails at once with the argument's name."""

import functools
import inspect
import numbers
import reprlib
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

from deviceapi.errors import Invalid
from deviceapi.keys import ObjectKey

T = TypeVar("T")


class WrongType(Invalid, TypeError):
    """An argument, or a field of one, has the wrong type. It is `Invalid`, as every request that cannot be sent is."""


def wrong_type(argument: str, value: object, wanted: str) -> WrongType:
    return WrongType(f"{argument} must be {wanted}, not {_describe(value)}")


def check_type(argument: str, value: object, cls: type[Any] | tuple[type[Any], ...], wanted: str) -> None:
    if not isinstance(value, cls):
        raise wrong_type(argument, value, wanted)


def check_text(argument: str, value: object) -> None:
    if not isinstance(value, str):
        raise wrong_type(argument, value, "a str")


def check_int(argument: str, value: object) -> None:
    if not isinstance(value, numbers.Integral):
        raise wrong_type(argument, value, "an int")


def check_seconds(argument: str, value: object, *, or_timedelta: bool = False) -> None:
    """Checks a number of seconds. None passes, since it stands for no limit or for the default."""
    if (
        value is None
        or isinstance(value, (float, int, numbers.Real))
        or (or_timedelta and isinstance(value, timedelta))
    ):
        return
    raise wrong_type(argument, value, "a number of seconds" + " or a timedelta" * or_timedelta)


def in_seconds(span: float | timedelta) -> float:
    return span.total_seconds() if isinstance(span, timedelta) else span


def not_a_key(argument: str, value: object) -> WrongType:
    """Returns the error for something that was given in place of an object's name or key."""
    error = wrong_type(argument, value, "a str or an ObjectKey")
    return WrongType(f"{error}; pass its .key") if isinstance(getattr(value, "key", None), ObjectKey) else error


def as_iterable(argument: str, values: Iterable[T], wanted: str) -> Iterable[T]:
    """Returns `values`. It refuses a single item, and a string, whose characters would be taken for items."""
    if isinstance(values, str | ObjectKey) or not isinstance(values, Iterable):
        raise wrong_type(argument, values, f"a list of {wanted}")
    return values


def check_function(argument: str, function: Any, *parameters: str) -> None:
    """Checks that a plain or async function can be called with these parameters."""
    wanted = f"a function of ({', '.join(parameters)})"
    if not callable(function):
        raise wrong_type(argument, function, wanted)
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except ValueError:  # Some built-in functions have no signature.
        pass
    except TypeError as error:
        raise WrongType(f"{argument} must be {wanted}, but {name_of(function)} is not: {error}") from None


def check_plain_function(argument: str, function: Any, *parameters: str) -> None:
    """Checks a function whose result is not awaited."""
    check_function(argument, function, *parameters)
    if inspect.iscoroutinefunction(function):
        raise WrongType(f"{argument} is never awaited; define {name_of(function)} with 'def', not 'async def'")


def check_async_function(argument: str, function: Any, *parameters: str) -> None:
    """Checks a function whose result is awaited. A lambda or a callable object passes, as it may return a coroutine."""
    check_function(argument, function, *parameters)
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isasyncgenfunction(function):
        raise WrongType(f"{argument} must return its result, but {name_of(function)} has a 'yield'")
    is_a_def = (inspect.isfunction(function) or inspect.ismethod(function)) and function.__name__ != "<lambda>"
    if is_a_def and not inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction)):
        raise WrongType(f"{argument} must be an async function; define {name_of(function)} with 'async def'")


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _describe(value: object) -> str:
    if value is None:
        return "None"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    name = type(value).__name__
    if isinstance(value, str | bytes | int | float):
        return f"the {name} {reprlib.repr(value)}"
    return f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"
