"""Reads the YAML or JSON files that people hand to our commands, and writes the YAML that those print."""

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import is_unsafe, quote

MAX_FILE_BYTES = 4 * 1024 * 1024
MAX_DEPTH = 64
MAX_VALUES = 200_000


def read_documents(source: str, on_duplicate_key: Callable[[str], None] | None = None) -> list[Any]:
    """Returns the non-empty documents of a file, or of standard input for "-". Any failure raises `Invalid`.

    A duplicate key is ambiguous, and so an error. With `on_duplicate_key` it is reported there, and the last one wins.
    """
    name = "standard input" if source == "-" else source
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) if source == "-" else Path(source).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES} bytes")
        for duplicate in _inspect(yaml.parse(data, yaml.CSafeLoader)):
            if on_duplicate_key is None:
                raise ValueError(f"{duplicate}; remove one")
            on_duplicate_key(f"{name}: {duplicate}; the last one counts")
        return [document for document in yaml.load_all(data, _Loader) if document is not None]
    except OSError as error:
        raise Invalid(f"cannot read {name}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise Invalid(f"{name}{where}: not YAML or JSON: {error.problem}{_hint(data, error)}") from None
    except yaml.reader.ReaderError as error:
        raise Invalid(f"{name}, byte {error.position}: not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except ValueError as error:
        raise Invalid(f"{name}: {error}") from None
    except (LookupError, AttributeError):  # The loader raises these for input such as `!!bool x`.
        raise Invalid(f"{name}: a value does not fit its !! tag") from None


def to_yaml(documents: Iterable[Any], *, sort_keys: bool = False) -> str:
    """Writes YAML that means the same to Python and to Go, which kubectl and Helm are written in."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=sort_keys, width=120, allow_unicode=True)


class _Loader(yaml.CSafeLoader):
    """Like Go's, this loader reads no base-60 numbers: 0000:17:00.0 is a PCI address, and 1:0 a MIG device."""

    def resolve(self, kind: type[yaml.Node], value: str | None, implicit: object) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return "tag:yaml.org,2002:str" if tag.endswith((":int", ":float")) and ":" in (value or "") else tag


class _Dumper(yaml.SafeDumper):
    """This dumper also quotes strings that only Go reads as a boolean, number or time: y, 1e3, 089, 0o7, 2026-1-2."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_doubtful = re.fullmatch(r"[yYnN]|[-+.0-9][-+.,:_ 0-9a-fA-FoOxXtTZ]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if is_doubtful or _must_escape(text) else None)

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = not _must_escape(text)
        super().write_double_quoted(text, split)
        self.allow_unicode = True

    def ignore_aliases(self, data: Any) -> bool:
        return True  # Shared values would come out as anchors.


_Dumper.add_representer(str, _Dumper.represent_text)


def _must_escape(text: str) -> bool:
    """Returns whether the text has a character, beyond ASCII, that a terminal should not get. PyYAML lets some by."""
    return not text.isascii() and any(is_unsafe(char) for char in text if not char.isascii())


def _hint(data: bytes, error: yaml.MarkedYAMLError) -> str:
    """Shows the line, escaped, since the cause is often something that cannot be seen."""
    mark = error.problem_mark
    line = b"".join(data.splitlines()[mark.line : mark.line + 1]).decode(errors="replace") if mark else ""
    shown = f", in {quote(line)}" if line else ""
    if line.startswith("\t"):
        return f"{shown}; indent with spaces, not tabs"
    if "alias" in f"{error.context} {error.problem}":
        return f"{shown}; put a value that starts with * in quotes"
    return shown


@dataclass
class _Collection:
    """This is a YAML mapping or sequence that `_inspect` has entered and not yet left."""

    anchor: str | None
    values_before: int
    is_mapping: bool
    children: int = 0
    keys: set[str] = field(default_factory=set)


def _inspect(events: Iterable[Any]) -> list[str]:
    """Returns the duplicate keys. Raises ValueError if the document is too deep or too large once aliases expand."""
    open_collections: list[_Collection] = []
    sizes: dict[str | None, int] = {}
    duplicates = []
    values = 0
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            closed = open_collections.pop()
            sizes[closed.anchor] = values - closed.values_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        line = f"line {event.start_mark.line + 1}" if event.start_mark else "somewhere"
        if open_collections:
            parent = open_collections[-1]
            parent.children += 1
            if parent.is_mapping and parent.children % 2 and isinstance(event, yaml.ScalarEvent):
                if event.value in parent.keys:
                    duplicates.append(f"{line}: the key {quote(event.value)} is given twice")
                parent.keys.add(event.value)
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append(_Collection(event.anchor, values, isinstance(event, yaml.MappingStartEvent)))
            sizes[event.anchor] = MAX_VALUES  # Until it closes, an alias to it is a loop.
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH or values > MAX_VALUES:
            raise ValueError(f"{line}: past the limits of {MAX_DEPTH} levels and {MAX_VALUES} values")
    return duplicates
