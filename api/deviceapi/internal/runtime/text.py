"""Makes untrusted text safe to put in messages, logs and terminals."""


def quote(text: str) -> str:
    """Returns the text quoted, escaped, and short enough for an error message in gRPC's trailers."""
    return repr(text) if len(text) <= 100 else f"{text[:100]!r}..."


def printable(text: str) -> str:
    """Returns the text with line breaks and terminal controls escaped, so that it cannot forge a line or a screen."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def cut_to_bytes(text: str, most: int) -> str:
    """Returns as many whole characters from the start of the text as fit into `most` bytes of UTF-8."""
    return text.encode()[:most].decode(errors="ignore")
