"""Responses are spliced together from objects that were encoded once, when they were written."""


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field, for numbers up to 15."""
    head = bytearray((number << 3 | 2,))
    size = len(payload)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return b"".join((head, payload))
