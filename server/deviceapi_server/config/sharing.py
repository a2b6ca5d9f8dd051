"""The rules for which resource name a device is offered under, and how it is shared: by time-slicing or MPS."""

import fnmatch
import re
from typing import NamedTuple


class NamingRule(NamedTuple):
    """Offers the devices that match a pattern under a resource name."""

    pattern: str
    """Matched against a GPU's product name or a MIG device's profile. The only wildcard is `*`."""
    resource: str

    def matches(self, text: str) -> bool:
        return fnmatch.fnmatchcase(text, re.sub(r"[?[]", r"[\g<0>]", self.pattern))


class Naming(NamedTuple):
    """The config file's `resources` section: the naming rules for whole GPUs, and for MIG devices."""

    gpus: tuple[NamingRule, ...] = ()
    mig: tuple[NamingRule, ...] = ()

    def __str__(self) -> str:
        return ", ".join(f"{rule.pattern} as {rule.resource}" for rule in (*self.gpus, *self.mig)) or "none"


class SharingRule(NamedTuple):
    """Offers some or all of a resource's devices several times each, under the name `offered_as`."""

    resource: str
    replicas: int
    offered_as: str
    devices: int | tuple[str, ...] | None = None
    """Which devices to share: a count for the first N, a tuple of device names, or None for all."""


class Sharing(NamedTuple):
    """The config file's `sharing` section. The rules share devices by time-slicing, unless `mps` is set."""

    rules: tuple[SharingRule, ...] = ()
    mps: bool = False
    one_per_request: bool = False

    def __str__(self) -> str:
        if not self.rules:
            return "none"
        terms = list(map(_describe_rule, self.rules)) + (["one per request"] if self.one_per_request else [])
        return f"{'MPS' if self.mps else 'time-slicing'}: {', '.join(terms)}"


def _describe_rule(rule: SharingRule) -> str:
    chosen = f"the first {rule.devices}" if isinstance(rule.devices, int) else " ".join(rule.devices or ())
    name = "" if rule.offered_as == rule.resource else f" as {rule.offered_as}"
    return f"{rule.resource}{f' ({chosen})' if chosen else ''} x{rule.replicas}{name}"
