"""Keeps the process's peak memory down."""

import ctypes

_M_ARENA_MAX = -8  # From glibc's malloc.h.


def share_one_heap() -> None:
    """glibc gives threads heaps of their own, so what one has freed after a flood is of no use to the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
