"""What each check of a GPU's vitals does when it fails, and how soon."""

from collections.abc import Mapping
from dataclasses import dataclass, field

OFF, WARN, FAIL = ACTIONS = ("off", "warn", "fail")


@dataclass(frozen=True)
class CheckRule:
    action: str = WARN
    for_seconds: float = 0.0
    clear_after_seconds: float = 0.0


# The first three are latched by the GPU, and cannot flap.
DEFAULT_RULES = {
    "remapFailed": CheckRule(FAIL),
    "remapPending": CheckRule(),
    "uncorrectableEcc": CheckRule(),
    "slowdown": CheckRule(for_seconds=300, clear_after_seconds=300),
    "pcieWidth": CheckRule(clear_after_seconds=60),
    "nvlinkDown": CheckRule(clear_after_seconds=60),
    "fabric": CheckRule(for_seconds=300, clear_after_seconds=60),
    "vitalsUnreadable": CheckRule(for_seconds=120, clear_after_seconds=60),
}


@dataclass(frozen=True)
class CheckRules:
    given: Mapping[str, CheckRule] = field(default_factory=dict)
    """Those that the config file names."""

    def of(self, name: str, *, may_fail_by_default: bool) -> CheckRule:
        rule = self.given.get(name, DEFAULT_RULES[name])
        is_excused = name not in self.given and rule.action == FAIL and not may_fail_by_default
        return CheckRule() if is_excused else rule

    def __str__(self) -> str:
        return ", ".join(
            f"{name}: {rule.action} for {rule.for_seconds:g}s, clear after {rule.clear_after_seconds:g}s"
            for name, rule in self.given.items()
        )
