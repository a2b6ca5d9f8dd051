"""Tells an Xid that is heard a second way from a second Xid."""

import time
from collections import Counter

import cachetools

from deviceapi_server.driver.interface import Xid

SAME_WITHIN_SECONDS = 10.0


class XidTally:
    """NVML's events carry no time or number to match a line by. So as many have happened as the fullest source says."""

    def __init__(self) -> None:
        self._runs: cachetools.TTLCache[object, Counter[str]] = cachetools.TTLCache(
            4096, SAME_WITHIN_SECONDS, timer=time.monotonic
        )

    def is_new(self, xid: Xid) -> bool:
        key = xid.uuid, xid.code, xid.gpu_instance_id
        counts = self._runs[key] = self._runs.get(key, Counter())
        so_far = max(counts.values(), default=0)
        counts[xid.source] += 1
        return counts[xid.source] > so_far
