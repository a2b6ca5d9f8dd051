"""The rules for the checks on a GPU's vitals and on network ports: what a failing check does, and after how long."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

OFF = "off"
WARN = "warn"
FAIL = "fail"
ACTIONS = (OFF, WARN, FAIL)
# For these two, `clearAfter` is how long a fault or a job's trouble is remembered.
REPEATED_FAULTS_CHECK = "repeatedFaults"
SUSPECTED_BY_JOBS_CHECK = "suspectedByJobs"
_WEEK = 7 * 86_400


@dataclass(frozen=True)
class CheckRule:
    """One check's action, how long it must fail before that applies, and how long it must pass to clear."""

    action: str = WARN
    for_seconds: float = 0.0
    clear_after_seconds: float = 0.0


# The GPU latches the first five, so they cannot flap, and need no delays.
DEFAULT_RULES = {
    "remapFailed": CheckRule(FAIL),
    "sramThreshold": CheckRule(FAIL),
    "unrepairableMemory": CheckRule(FAIL),
    "remapPending": CheckRule(),
    "uncorrectableEcc": CheckRule(),
    "slowdown": CheckRule(for_seconds=300, clear_after_seconds=300),
    "pcieWidth": CheckRule(clear_after_seconds=60),
    "nvlinkDown": CheckRule(clear_after_seconds=60),
    "fewerLinks": CheckRule(for_seconds=300),
    "fabric": CheckRule(FAIL, for_seconds=300, clear_after_seconds=60),
    "fabricHealth": CheckRule(FAIL, for_seconds=60, clear_after_seconds=60),
    "fabricDegraded": CheckRule(for_seconds=60, clear_after_seconds=60),
    "vitalsUnreadable": CheckRule(for_seconds=120, clear_after_seconds=60),
    REPEATED_FAULTS_CHECK: CheckRule(FAIL, clear_after_seconds=_WEEK),
    SUSPECTED_BY_JOBS_CHECK: CheckRule(clear_after_seconds=_WEEK),
    "nicFirmware": CheckRule(),
    "nicFlapping": CheckRule(),
    "nicMissing": CheckRule(for_seconds=10, clear_after_seconds=60),
    "nicDown": CheckRule(clear_after_seconds=60),
    "nicInactive": CheckRule(for_seconds=120, clear_after_seconds=60),
    "nicRate": CheckRule(clear_after_seconds=60),
    "nicPcieWidth": CheckRule(clear_after_seconds=60),
    "nicErrors": CheckRule(clear_after_seconds=600),
    "nicHot": CheckRule(),
    "nicBelowSiblings": CheckRule(for_seconds=300),
    "nicUnreadable": CheckRule(for_seconds=60, clear_after_seconds=60),
}


@dataclass(frozen=True)
class CheckRules:
    """The config file's `health.checks`, with the defaults for the checks that it leaves out."""

    given: Mapping[str, CheckRule] = field(default_factory=dict)
    """The rules that the config file sets, by check name."""

    def of(self, name: str, *, may_fail_by_default: bool) -> CheckRule:
        """Returns a check's rule. Without `may_fail_by_default`, a default of `fail` is lowered to `warn`."""
        rule = self.given.get(name, DEFAULT_RULES[name])
        only_warns = name not in self.given and rule.action == FAIL and not may_fail_by_default
        return replace(rule, action=WARN) if only_warns else rule

    def __str__(self) -> str:
        return ", ".join(
            f"{name}: {rule.action} for {rule.for_seconds:g}s, clear after {rule.clear_after_seconds:g}s"
            for name, rule in self.given.items()
        )
