"""The limits of a budget, as its arguments give them."""

import math
import re
from datetime import timedelta
from fractions import Fraction
from typing import NamedTuple, Self

from deviceapi.runtime import Kind
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_client._manager.running import in_seconds

LARGEST_LIMIT = 1000
"""The hour's actions must fit into a Lease's annotation, and the slots into one list."""
_LONGEST_TIMEOUT = 2**31 - 1  # This is the longest duration of a Lease.

Limit = int | Fraction
"""A number of actions, or a share of the fleet."""


class Terms(NamedTuple):
    at_once: Limit | None
    per_hour: Limit | None
    share_of: Kind
    timeout: int

    @classmethod
    def checked(
        cls,
        at_once: int | str | None,
        per_hour: int | str | None,
        share_of: type[Gpu] | type[GpuNode],
        timeout: float | timedelta,
    ) -> Self:
        seconds = in_seconds(timeout)
        if at_once is None and per_hour is None:
            raise ValueError("a budget needs at_once, per_hour or both")
        if share_of not in (Gpu, GpuNode):
            raise TypeError(f"share_of must be Gpu or GpuNode, not {share_of!r}")
        if not isinstance(seconds, int | float) or not 1 <= seconds <= _LONGEST_TIMEOUT:
            raise ValueError(f"timeout must be a number of seconds, at least 1, not {timeout!r}")
        return cls(_limit(at_once, "at_once"), _limit(per_hour, "per_hour"), share_of._kind, math.ceil(seconds))


def _limit(value: int | str | None, argument: str) -> Limit | None:
    if value is None or (type(value) is int and 0 <= value <= LARGEST_LIMIT):
        return value
    if isinstance(value, str) and (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?%", value)):
        share = Fraction(match[1]) / 100
        if share <= 1:
            return share
    raise ValueError(f'{argument} must be a number up to {LARGEST_LIMIT}, or a share such as "5%", not {value!r}')


def number_for(share: Fraction, fleet_size: int) -> int:
    """It is rounded down, but any share above zero allows one action."""
    return min(max(math.floor(share * fleet_size), 1 if share else 0), LARGEST_LIMIT)
