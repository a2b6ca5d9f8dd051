"""What devices are called, and how they are shared: by time-slicing or by MPS."""

import fnmatch
import re
from typing import NamedTuple


class NamingRule(NamedTuple):
    pattern: str
    """For a GPU's product or a MIG device's profile. Only * is special."""
    resource: str

    def matches(self, text: str) -> bool:
        return fnmatch.fnmatchcase(text, re.sub(r"[?[]", r"[\g<0>]", self.pattern))


class Naming(NamedTuple):
    gpus: tuple[NamingRule, ...] = ()
    mig: tuple[NamingRule, ...] = ()

    def __str__(self) -> str:
        return ", ".join(f"{rule.pattern} as {rule.resource}" for rule in (*self.gpus, *self.mig)) or "none"


class SharingRule(NamedTuple):
    resource: str
    replicas: int
    offered_as: str
    devices: int | tuple[str, ...] | None = None
    """The first so many, those that are named, or all."""


class Sharing(NamedTuple):
    rules: tuple[SharingRule, ...] = ()
    mps: bool = False
    one_per_request: bool = False

    def __str__(self) -> str:
        if not self.rules:
            return "none"
        terms = list(map(_told, self.rules)) + (["one per request"] if self.one_per_request else [])
        return f"{'MPS' if self.mps else 'time-slicing'}: {', '.join(terms)}"


def _told(rule: SharingRule) -> str:
    chosen = f"the first {rule.devices}" if isinstance(rule.devices, int) else " ".join(rule.devices or ())
    name = "" if rule.offered_as == rule.resource else f" as {rule.offered_as}"
    return f"{rule.resource}{f' ({chosen})' if chosen else ''} x{rule.replicas}{name}"
