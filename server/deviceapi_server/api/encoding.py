"""Responses are spliced together from objects that were encoded once, when they were written."""

import functools


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field, for numbers up to 15."""
    return head(number, len(payload)) + payload


@functools.lru_cache(4096)
def head(number: int, size: int) -> bytes:
    """What comes before a payload of that size."""
    encoded = bytearray((number << 3 | 2,))
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    encoded.append(size)
    return bytes(encoded)
