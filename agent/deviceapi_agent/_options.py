"""What the flags of repair and of burn-in have in common."""

from collections.abc import Callable

from deviceapi.internal.cluster.config_switch import option
from deviceapi.internal.cluster.shares import Limit

Command = Callable[..., None]


def positive_limit(*, advice: str = "") -> Callable[[str | Limit], Limit]:
    """Returns the type of a flag that takes a limit. It refuses 0, and adds the advice to that error."""

    def limit(text: str | Limit) -> Limit:  # click shows this function's name in the help, as LIMIT.
        parsed = Limit.parse(text)
        if not parsed.number:
            raise ValueError(f"must be above 0; {advice}" if advice else "must be above 0")
        return parsed

    return limit


def with_options(command: Command, options: dict[str, tuple[object, str]], policy: type) -> Command:
    """Adds a flag for each of these fields of the policy. `options` has each one's type and help."""
    for name, (flag_type, help) in reversed(options.items()):
        flag = f"--{name.replace('_', '-')}"
        command = option(flag, type=flag_type, default=getattr(policy, name), help=help)(command)
    return command
