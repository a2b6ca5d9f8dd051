"""Makes untrusted text safe to put in messages, logs and terminals."""

import json
import unicodedata

# These are controls, invisible formatting such as a change of direction, lone surrogates, and line breaks.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji are spelt with these.


def is_unsafe(char: str) -> bool:
    """Returns whether the character could forge a line or a screen. Any script's letters and spaces are safe."""
    return unicodedata.category(char) in _UNSAFE_CATEGORIES and char not in _JOINERS


def quote(text: str) -> str:
    """Returns the text quoted, escaped, and short enough for an error message in gRPC's trailers."""
    return repr(text) if len(text) <= 100 else f"{text[:100]!r}..."


def printable(text: str) -> str:
    """Returns the text with line breaks and terminal controls escaped, so that it cannot forge a line or a screen."""
    return text if text.isprintable() else "".join(repr(char)[1:-1] if is_unsafe(char) else char for char in text)


def printable_json(value: object, indent: int | None = None) -> str:
    """Returns JSON in which text reads as it was typed, and only what `printable` would escape is escaped."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    if text.isascii():
        return text.replace("\x7f", "\\u007f")
    return "".join(json.dumps(char)[1:-1] if char != "\n" and is_unsafe(char) else char for char in text)


def cut_to_bytes(text: str, most: int) -> str:
    """Returns as many whole characters from the start of the text as fit into `most` bytes of UTF-8."""
    return text.encode()[:most].decode(errors="ignore")
