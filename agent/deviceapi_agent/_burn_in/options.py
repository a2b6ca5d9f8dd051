"""Declares the burn-in flags, and turns their values into a `BurnInPolicy`."""

from typing import Any

from deviceapi.internal.cluster.config_switch import option
from deviceapi.internal.codec.durations import seconds
from deviceapi_agent._burn_in.policy import BurnInPolicy
from deviceapi_agent._options import Command, positive_limit, with_options

# With its margin, a test must fit into the day for which the server lends a GPU.
_LONGEST_SECONDS = 23 * 3600
_LIMIT = positive_limit()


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


_OPTIONS: dict[str, tuple[object, str]] = {
    "burn_in_command": (str, "For sh, with $GPU_UUID and $GPU_INDEX, in place of the built-in test."),
    "burn_in_timeout": (timeout, "After which a test has hung. The built-in one gets a minute at most."),
    "burn_in_every": (interval, "How long a free GPU may go untested. 0 for no such tests."),
    "max_concurrent_burn_ins": (
        _LIMIT,
        "Nodes with a routine test: a number, a share such as 5%, or 3,5% for the larger.",
    ),
    "max_alike_failures": (_LIMIT, "Nodes that may fail alike in a day. One more, and the test is suspected."),
}


def burn_in_options(command: Command) -> Command:
    command = with_options(command, _OPTIONS, BurnInPolicy)
    return option("--burn-in", is_flag=True, help="Test GPUs that no pod holds.")(command)


def take_burn_in_policy(arguments: dict[str, Any]) -> BurnInPolicy:
    """Removes the burn-in flags from a command's arguments, and returns them as a policy."""
    given = {name: arguments.pop(name) for name in _OPTIONS}
    given["burn_in_command"] = given["burn_in_command"].strip()  # A blank command would pass every GPU.
    return BurnInPolicy(is_on=arguments.pop("burn_in"), **given)
