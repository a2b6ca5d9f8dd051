"""The limits of a budget, as its arguments give them."""

import math
from datetime import timedelta
from typing import NamedTuple, Self

from deviceapi.internal.cluster.shares import Limit
from deviceapi.internal.runtime.arguments import in_seconds
from deviceapi.runtime import Kind
from deviceapi.v1alpha1 import Gpu, GpuNode

_LONGEST_TIMEOUT = 2**31 - 1  # This is the longest duration of a Lease.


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
    try:
        return None if value is None else Limit.parse(value)
    except ValueError as error:
        raise ValueError(f"{argument} {error}") from None
