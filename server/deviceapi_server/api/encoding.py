"""Responses are spliced together from objects that were encoded once, when they were written."""

import functools


def field(number: int, payload: bytes) -> bytes:
    """Encodes a length-delimited protobuf field. The field's number must be 15 or less."""
    return head(number, len(payload)) + payload


@functools.lru_cache(4096)
def head(number: int, size: int) -> bytes:
    """Encodes the tag and the length that come before a payload of that size."""
    encoded = bytearray((number << 3 | 2,))
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    encoded.append(size)
    return bytes(encoded)
