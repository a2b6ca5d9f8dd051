"""Declares the burn-in flags, and turns their values into a `BurnInPolicy`."""

from collections.abc import Callable
from typing import Any

from deviceapi.internal.cluster.config_switch import option
from deviceapi.internal.cluster.shares import Limit
from deviceapi.internal.codec.durations import seconds
from deviceapi_agent._burn_in.policy import BurnInPolicy

# With its margin, a test must fit into the day for which the server lends a GPU.
_LONGEST_SECONDS = 23 * 3600


def timeout(text: str | float) -> float:
    span = seconds(text)
    if not 1 <= span <= _LONGEST_SECONDS:
        raise ValueError(f"{text} is not between 1s and 23h")
    return span


def interval(text: str | float) -> float:
    span = seconds(text)
    if span and span < 1:
        raise ValueError(f"{text} is neither 0 nor at least 1s")
    return span


def limit(text: str | Limit) -> Limit:
    parsed = Limit.parse(text)
    if not parsed.number:
        raise ValueError("must be above 0")
    return parsed


_OPTIONS: dict[str, tuple[object, str]] = {
    "burn_in_command": (str, "For sh, with $GPU_UUID and $GPU_INDEX, in place of the built-in test."),
    "burn_in_timeout": (timeout, "After which a test has hung. The built-in one gets a minute at most."),
    "burn_in_every": (interval, "How long a free GPU may go untested. 0 for no such tests."),
    "max_concurrent_burn_ins": (
        limit,
        "Nodes with a routine test: a number, a share such as 5%, or 3,5% for the larger.",
    ),
    "max_alike_failures": (limit, "Nodes that may fail alike in a day. One more, and the test is suspected."),
}


def burn_in_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (type, help) in reversed(_OPTIONS.items()):
        default = getattr(BurnInPolicy, name)
        command = option(f"--{name.replace('_', '-')}", type=type, default=default, help=help)(command)
    return option("--burn-in", is_flag=True, help="Test GPUs that no pod holds.")(command)


def take_burn_in_policy(arguments: dict[str, Any]) -> BurnInPolicy:
    """Removes the burn-in flags from a command's arguments, and returns them as a policy."""
    given = {name: arguments.pop(name) for name in _OPTIONS}
    given["burn_in_command"] = given["burn_in_command"].strip()  # A blank command would pass every GPU.
    return BurnInPolicy(is_on=arguments.pop("burn_in"), **given)
