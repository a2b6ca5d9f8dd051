"""Kubernetes-style markers: comment lines such as `// +genclient:onlyVerbs=get,list`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from deviceapi_codegen.compiler import Place, SourceFile
from deviceapi_codegen.errors import GeneratorError

PACKAGE: Place = (FileDescriptorProto.PACKAGE_FIELD_NUMBER,)

# A trailing "=" means that the marker takes a value.
_ON_PACKAGE = ("groupName=",)
_ON_MESSAGE = (
    "genclient",
    "genclient:nonNamespaced",
    "genclient:noStatus",
    "genclient:mirrored",
    "genclient:column=",
    "genclient:onlyVerbs=",
    "genclient:skipVerbs=",
    "genclient:method=",
    "genclient:query=",
    "genclient:expansion=",
    "resourceName=",
)
_MARKER = re.compile(r"\s*//+\s*\+(?P<name>[A-Za-z][^=]*)(?:(?P<equals>=)(?P<value>.*))?")


@dataclass(frozen=True)
class Marker:
    """This is one parsed marker. `origin` is its file and line, for error messages."""

    name: str
    value: str
    origin: str

    def error(self, problem: str) -> GeneratorError:
        return GeneratorError(f"{self.origin}: {problem}")


def read_markers(file: SourceFile) -> dict[Place, list[Marker]]:
    """Returns the markers above the package and above each top-level message. A marker anywhere else is an error."""
    # Read from the text, since protoc drops some comments and gives no line for the rest.
    lines = file.path.read_text("utf-8-sig", errors="replace").split("\n")
    allowed: dict[Place, tuple[str, ...]] = {PACKAGE: _ON_PACKAGE}
    for index in range(len(file.descriptor.message_type)):
        allowed[FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER, index] = _ON_MESSAGE
    owners = {number: place for place in allowed for number in _comment_lines_above(lines, file.line(place))}

    found: dict[Place, list[Marker]] = {}
    for number, line in enumerate(lines, 1):
        match = _MARKER.fullmatch(line)
        if not match:
            continue
        marker = Marker(match["name"].strip(), (match["value"] or "").strip(), f"{file.path}:{number}")
        spelling = marker.name + (match["equals"] or "")
        if spelling not in _ON_PACKAGE + _ON_MESSAGE:
            known = ", ".join(f"+{name}" for name in _ON_PACKAGE + _ON_MESSAGE)
            raise marker.error(f"unknown marker +{spelling}; the markers are {known}")
        if number not in owners or spelling not in allowed[owners[number]]:
            home = "the package" if spelling in _ON_PACKAGE else "a top-level message"
            raise marker.error(f"+{spelling} belongs above {home}")
        if match["equals"] and not marker.value:
            raise marker.error(f"+{spelling} needs a value")
        found.setdefault(owners[number], []).append(marker)
    return found


def _comment_lines_above(lines: list[str], declaration: int) -> Iterator[int]:
    for number in range(declaration - 1, 0, -1):
        text = lines[number - 1].strip()
        if text and not text.startswith("//"):
            return
        yield number
