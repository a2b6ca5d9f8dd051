"""Showing a user's text so that it stays text."""


def quote(text: str) -> str:
    """A user's text, safe to put in a message: escaped, and short enough for gRPC's trailers."""
    return repr(text) if len(text) <= 100 else f"{text[:100]!r}..."


def printable(text: str) -> str:
    """The text with line breaks and terminal controls spelled out, so that it cannot forge a line or a screen."""
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def cut_to_bytes(text: str, most: int) -> str:
    """Its start, in whole characters."""
    return text.encode()[:most].decode(errors="ignore")
