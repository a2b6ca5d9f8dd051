"""Limits that may be a share of the fleet. Importing this does not need the `kubernetes` extra."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple, Self

from deviceapi.internal.fleet.mirrors import path_of
from deviceapi.runtime import Kind

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Cluster

LARGEST_LIMIT = 1000
"""The hour's actions must fit into a Lease's annotation, and the slots into one list."""
_CACHE_SECONDS = 30.0
_FORM = re.compile(r"(?P<number>[0-9]{1,4})|(?:(?P<least>[0-9]{1,4}) ?, ?)?(?P<percent>[0-9]{1,3}(?:\.[0-9]+)?) ?%")


class Limit(NamedTuple):
    """A number, or a share of the fleet if that is more."""

    number: int
    share: Fraction = Fraction(0)

    @classmethod
    def parse(cls, value: object) -> Self:
        """Reads 10, "5%", or "10,5%" for the larger of the two. Raises ValueError for anything else."""
        if match := _FORM.fullmatch(str(value).strip()):
            share = Fraction(match["percent"] or 0) / 100
            number = int(match["number"] or match["least"] or share > 0)  # Any share above zero allows one.
            if number <= LARGEST_LIMIT and share <= 1:
                return cls(number, share)
        raise ValueError(
            f'must be a number up to {LARGEST_LIMIT}, a share such as "5%", or both as "10,5%", not {value!r}'
        )

    def in_fleet_of(self, size: int) -> int:
        return min(max(self.number, math.floor(self.share * size)), LARGEST_LIMIT)

    def __str__(self) -> str:
        return f"{self.number},{float(self.share * 100):g}%" if self.share else str(self.number)


class Fleet:
    """Counts the fleet's objects of one kind, with a request that returns only one of them."""

    def __init__(self, kind: Kind) -> None:
        self._path = path_of(kind)
        self.size = 0
        """As last counted."""
        self._counted_at = -math.inf

    async def number_for(self, limit: Limit, cluster: Cluster) -> int:
        now = cluster.clock.monotonic()
        if limit.share and now - self._counted_at >= _CACHE_SECONDS:
            page = await cluster.get(self._path, {"limit": "1"})
            self.size = len(page["items"]) + page["metadata"].get("remainingItemCount", 0)
            self._counted_at = now
        return limit.in_fleet_of(self.size)
