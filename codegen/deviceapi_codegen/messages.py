"""The messages and enums of a compilation, checked for what the generated code cannot express."""

import keyword
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

from deviceapi_codegen.compiler import Compilation, Place, SourceFile
from deviceapi_codegen.kinds import META_PACKAGE

META_FILE = "device/v1alpha1/meta.proto"
TIMES = {".google.protobuf.Timestamp": "timestamp", ".google.protobuf.Duration": "duration"}
_IMPORTABLE = {META_FILE, *(f"google/protobuf/{name}.proto" for name in ("timestamp", "duration", "empty"))}
_SHARED_TYPES = {f".{META_PACKAGE}.{name}" for name in ("ObjectMeta", "ListMeta", "Condition", "OwnerReference")}
# A generated dataclass or enum inherits these names, so no field or value may have them.
_TAKEN_FIELD_NAMES = {"dump", "load", "parse", "to_dict", "from_dict", "to_json", "from_json", "is_set", "self"}
_TAKEN_ENUM_NAMES = {"name", "value", "proto_name", "from_string", "mro"}

Shape = Literal["single", "optional", "repeated", "map"]


@dataclass
class Enum:
    name: str
    own: bool
    """Whether it is declared in the files being generated, rather than imported. The same goes for a Message."""
    comment: list[str]
    values: dict[str, int]


@dataclass
class Message:
    name: str
    full_name: str
    own: bool
    comment: list[str]
    fields: list["Field"] = field(default_factory=list)

    def reachable_types(self) -> set[str]:
        """Returns the full names of every type that this message can hold, at any depth."""
        seen: set[str] = set()
        pending = list(self.fields)
        while pending:
            held = pending.pop()
            if held.type_name not in seen:
                seen.add(held.type_name)
                pending += held.message.fields if held.message else []
        return seen


@dataclass
class Field:
    name: str
    json_name: str
    number: int
    shape: Shape
    # For a map, these four describe its values.
    proto_type: str
    type_name: str
    message: Message | None
    enum: Enum | None
    key_type: str
    oneof: str
    comment: list[str]


class Schema:
    """A schema holds every message and enum by full name. Nested ones are flattened: `Outer.Inner` is `OuterInner`."""

    def __init__(self, compilation: Compilation) -> None:
        self.messages: dict[str, Message] = {}
        self.enums: dict[str, Enum] = {}
        self._map_entries: dict[str, DescriptorProto] = {}
        self._own_names: set[str] = set()
        for file in compilation.own:
            _check_file(file, compilation)
        files = [(file, False) for file in compilation.imported if file.descriptor.name == META_FILE]
        files += [(file, True) for file in compilation.own]
        # A field may name a type that is declared after it.
        declared = [(file, *found) for file, own in files for found in self._declare_file(file, own)]
        for file, place, descriptor, message in declared:
            for index in range(len(descriptor.field)):
                message.fields.append(self._read_field(file, place, descriptor, index))
        for name, message in self.messages.items():
            for held in message.fields:
                # A message that always held itself could never be built.
                if held.shape == "single" and held.message and name in held.message.reachable_types():
                    held.shape = "optional"

    def _declare_file(self, file: SourceFile, own: bool) -> Iterator[tuple[Place, DescriptorProto, Message]]:
        scope = f".{file.descriptor.package}"
        self._declare_enums(file, own, scope, (FileDescriptorProto.ENUM_TYPE_FIELD_NUMBER,), file.descriptor.enum_type)
        return self._declare_messages(
            file, own, scope, (FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER,), file.descriptor.message_type
        )

    def _declare_messages(
        self, file: SourceFile, own: bool, scope: str, parent: Place, descriptors: Iterable[DescriptorProto]
    ) -> Iterator[tuple[Place, DescriptorProto, Message]]:
        for index, descriptor in enumerate(descriptors):
            place = (*parent, index)
            full_name = f"{scope}.{descriptor.name}"
            if descriptor.options.map_entry:
                self._map_entries[full_name] = descriptor
                continue
            message = Message(self._python_name(file, own, place, full_name), full_name[1:], own, file.comment(place))
            self.messages[full_name] = message
            yield place, descriptor, message
            enums = DescriptorProto.ENUM_TYPE_FIELD_NUMBER
            nested = DescriptorProto.NESTED_TYPE_FIELD_NUMBER
            self._declare_enums(file, own, full_name, (*place, enums), descriptor.enum_type)
            yield from self._declare_messages(file, own, full_name, (*place, nested), descriptor.nested_type)

    def _declare_enums(
        self, file: SourceFile, own: bool, scope: str, parent: Place, descriptors: Iterable[EnumDescriptorProto]
    ) -> None:
        for index, descriptor in enumerate(descriptors):
            place = (*parent, index)
            full_name = f"{scope}.{descriptor.name}"
            for position, value in enumerate(descriptor.value):
                _check_name(file, (*place, descriptor.VALUE_FIELD_NUMBER, position), value.name, _TAKEN_ENUM_NAMES)
            values = {value.name: value.number for value in descriptor.value}
            self.enums[full_name] = Enum(
                self._python_name(file, own, place, full_name), own, file.comment(place), values
            )

    def _python_name(self, file: SourceFile, own: bool, place: Place, full_name: str) -> str:
        """Returns the type's Python name, and checks that no other type has it."""
        name = full_name.removeprefix(f".{file.descriptor.package}.").replace(".", "")
        if own:
            _check_name(file, place, name, self._own_names)
            self._own_names.add(name)
        return name

    def _read_field(self, file: SourceFile, parent: Place, holder: DescriptorProto, index: int) -> Field:
        place = (*parent, DescriptorProto.FIELD_FIELD_NUMBER, index)
        declared = holder.field[index]
        _check_name(file, place, declared.name, _TAKEN_FIELD_NAMES)
        value = declared
        key_type = ""
        shape: Shape = "single"
        if entry := self._map_entries.get(declared.type_name):
            shape = "map"
            key_type = _proto_type(entry.field[0])
            value = entry.field[1]
        elif declared.label == declared.LABEL_REPEATED:
            shape = "repeated"
        elif declared.HasField("oneof_index") or declared.type_name in TIMES:
            shape = "optional"
        message = self.messages.get(value.type_name)
        enum = self.enums.get(value.type_name)
        # The API's options are for requests alone, and have no dataclass that a kind could hold.
        is_option = message and not message.own and value.type_name not in _SHARED_TYPES and declared.name != "opts"
        if is_option or (value.type_name and not (message or enum or value.type_name in TIMES)):
            raise file.error(place, f"{value.type_name[1:]} is not supported as a field's type")
        in_oneof = declared.HasField("oneof_index") and not declared.proto3_optional
        return Field(
            name=declared.name,
            json_name=declared.json_name,
            number=declared.number,
            shape=shape,
            proto_type=_proto_type(value),
            type_name=value.type_name,
            message=message,
            enum=enum,
            key_type=key_type,
            oneof=holder.oneof_decl[declared.oneof_index].name if in_oneof else "",
            comment=file.comment(place),
        )


def _proto_type(declared: FieldDescriptorProto) -> str:
    return FieldDescriptorProto.Type.Name(declared.type).removeprefix("TYPE_").lower()


def _check_name(file: SourceFile, place: Place, name: str, taken: set[str]) -> None:
    if keyword.iskeyword(name) or name.startswith("_") or name in taken:
        raise file.error(place, f"the name {name!r} is taken in the generated Python; choose another")


def _check_file(file: SourceFile, compilation: Compilation) -> None:
    descriptor = file.descriptor
    if descriptor.syntax != "proto3":
        raise file.error((descriptor.SYNTAX_FIELD_NUMBER,), 'only syntax = "proto3" is supported')
    if not descriptor.package or descriptor.package != compilation.own[0].descriptor.package:
        raise file.error(
            (descriptor.PACKAGE_FIELD_NUMBER,), "the files of one run must declare one and the same package"
        )
    own = {each.descriptor.name for each in compilation.own}
    for index, name in enumerate(descriptor.dependency):
        if name not in own | _IMPORTABLE:
            raise file.error(
                (descriptor.DEPENDENCY_FIELD_NUMBER, index),
                f"importing {name} is not supported; a file may import {', '.join(sorted(_IMPORTABLE))} "
                "and the other files named in this run",
            )
