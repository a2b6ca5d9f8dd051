"""Fragments of Python source for the templates."""

from deviceapi_codegen.kinds import META_PACKAGE
from deviceapi_codegen.messages import TIMES, Field, Message

_SCALARS = {"string": "str", "bytes": "bytes", "bool": "bool", "float": "float", "double": "float"}
_ZEROS = {"str": '""', "bytes": 'b""', "bool": "False", "float": "0.0", "int": "0"}
_TIME_TYPES = {"timestamp": "datetime", "duration": "timedelta"}
# These fields of the built-in kinds are strings on the wire, and hold one of the words of a type in `deviceapi.health`.
_VOCABULARIES = {
    f"{META_PACKAGE}.{field}": f"_health.{vocabulary}"
    for vocabulary, fields in {
        "ConditionStatus": ["Condition.status"],
        "EventSeverity": ["Event.severity", "EventNote.severity"],
        "ActionField": [
            "Condition.recommended_action",
            "Fault.recommended_action",
            "GpuNodeStatus.recommended_action",
            "GpuStatus.client_action",
            "GpuStatus.recommended_action",
        ],
    }.items()
    for field in fields
}


def docstring(lines: list[str], indent: int = 4) -> str:
    text = f"\n{' ' * indent}".join(lines).replace("\\", "\\\\").replace('"""', r"\"\"\"")
    closing = f"\n{' ' * indent}" if len(lines) > 1 else " " * text.endswith('"')
    return "\n".join(line.rstrip() for line in f'"""{text}{closing}"""'.splitlines())


def bytes_lines(data: bytes) -> list[str]:
    return [repr(data[start : start + 48]) for start in range(0, len(data), 48)]


class FieldCode:
    """This writes the Python for one field: its annotations, declaration, and lines in converters and copies."""

    def __init__(self, field: Field, holder: Message) -> None:
        self._field = field
        self._time = TIMES.get(field.type_name, "")
        self._vocabulary = _VOCABULARIES.get(f"{holder.full_name}.{field.name}", "")
        self._sibling_names = {each.name for each in holder.fields}
        held = field.message or field.enum
        self._class = "" if held is None else held.name if held.own else f"_meta.{held.name}"

    def _builtin(self, name: str) -> str:
        # Inside a class, a field called "list" or "bytes" hides the builtin.
        return f"_builtins.{name}" if name in self._sibling_names else name

    def _scalar(self, proto_type: str) -> str:
        return self._builtin(_SCALARS.get(proto_type, "int"))

    # These properties give code for a dataclass.

    @property
    def annotation(self) -> str:
        field = self._field
        value = f"_datetime.{_TIME_TYPES[self._time]}" if self._time else self._class or self._scalar(field.proto_type)
        return {
            "single": self._vocabulary or value,
            "optional": f"{value} | None",
            "repeated": f"{self._builtin('list')}[{value}]",
            "map": f"{self._builtin('dict')}[{self._scalar(field.key_type)}, {value}]",
        }[field.shape]

    @property
    def type_ignore(self) -> str:
        """The comment for a line that puts the wire's string, which may be any, into a field with a vocabulary."""
        return "  # type: ignore[assignment, unused-ignore]" if self._vocabulary else ""

    @property
    def declaration(self) -> str:
        field = self._field
        wrapper = f"lambda: _objects.{self._time.title()}"
        if field.shape == "single" and field.message:
            return f"_objects.message_field({field.number}, lambda: {self._class}())"
        if field.shape == "map":
            types = f'"{field.key_type}", "{field.proto_type}"' + (f", unwrap_2={wrapper}" if self._time else "")
            return f'_betterproto.field({field.number}, "map", map_meta=_betterproto.map_meta({types}))'
        arguments = [str(field.number), f'"{field.proto_type}"']
        if field.shape != "single":
            arguments.append(f"{field.shape}=True")
        elif field.enum:
            arguments.append(f"default_factory=lambda: {self._class}(0)")
        if field.oneof:
            arguments.append(f'group="{field.oneof}"')
        if self._time:
            arguments.append(f"unwrap={wrapper}")
        return f"_betterproto.field({', '.join(arguments)})"

    @property
    def empty(self) -> str:
        """The field's value when it is not on the wire."""
        field = self._field
        if field.shape != "single":
            return {"optional": "None", "repeated": "[]", "map": "{}"}[field.shape]
        if field.message or field.enum:
            return f"{self._class}._empty()" if field.message else f"{self._class}(0)"
        return _ZEROS[_SCALARS.get(field.proto_type, "int")]

    @property
    def read(self) -> str:
        """The field's value, from the wire message `wire`."""
        field = self._field
        source = f"wire.{self._field.name}"
        if field.message:
            convert = f"{self._class}._from_wire({{}})"
        elif self._time:
            convert = f"_objects.read_{self._time}({{}})"
        else:
            convert = f"{self._class}({{}})" if field.enum else "{}"
        match field.shape:
            case "single" if not field.message:
                return convert.format(source)
            case "single" | "optional":
                return f'{convert.format(source)} if wire.HasField("{field.name}") else {self.empty}'
            # Most containers are empty, and iterating over one costs far more than testing whether it is.
            case "repeated":
                return f"[{convert.format('item')} for item in {source}[:]] if {source} else []"
            case "map":
                return f"{{key: {convert.format(f'{source}[key]')} for key in {source}}} if {source} else {{}}"

    @property
    def write(self) -> list[str]:
        """Statements that put `self`'s value into the empty wire message `wire`."""
        field = self._field
        value = f"self.{self._field.name}"
        slot = f"wire.{self._field.name}"
        if not field.message and not self._time:
            condition = f"{value} is not None" if field.shape == "optional" else value
            items = f"_objects.strings({value})" if field.proto_type == "string" else value
            store = {"repeated": f"{slot}.extend({items})", "map": f"{slot}.update({value})"}
            return [f"if {condition}:", f"    {store.get(field.shape, f'{slot} = {value}')}"]
        fill = "{0}._to_wire({1})" if field.message else f"_objects.write_{self._time}({{0}}, {{1}})"
        item = f"{field.name}_item"
        match field.shape:
            case "single":
                return [fill.format(value, slot)]
            case "optional":
                return [f"if {value} is not None:", f"    {slot}.SetInParent()", f"    {fill.format(value, slot)}"]
            case "repeated":
                return [f"for {item} in {value}:", f"    {fill.format(item, f'{slot}.add()')}"]
            case "map":
                key = f"{field.name}_key"
                return [f"for {key}, {item} in {value}.items():", f"    {fill.format(item, f'{slot}[{key}]')}"]

    @property
    def copy(self) -> str:
        """A value like `self`'s that shares nothing mutable with it."""
        field = self._field
        value = f"self.{self._field.name}"
        if not field.message:
            return f"{value}.copy()" if field.shape in ("repeated", "map") else value
        return {
            "single": f"{value}._copy()",
            "optional": f"None if {value} is None else {value}._copy()",
            "repeated": f"[item._copy() for item in {value}]",
            "map": f"{{key: item._copy() for key, item in {value}.items()}}",
        }[field.shape]

    # These properties give code for the type stub of a wire message.

    @property
    def _wire_value(self) -> str:
        if self._time:
            return f"_{self._time}.{self._time.title()}"
        return self._class if self._field.message else self._scalar(self._field.proto_type)

    @property
    def wire_annotation(self) -> str:
        field = self._field
        value = self._wire_value
        composite = field.proto_type == "message"
        if field.shape == "repeated":
            return f"_containers.Repeated{'Composite' if composite else 'Scalar'}FieldContainer[{value}]"
        if field.shape == "map":
            return f"_containers.{'Message' if composite else 'Scalar'}Map[{self._scalar(field.key_type)}, {value}]"
        return value

    @property
    def wire_argument(self) -> str:
        field = self._field
        value = self._wire_value
        containers = {
            "repeated": f"_abc.Iterable[{value}]",
            "map": f"_abc.Mapping[{self._scalar(field.key_type)}, {value}]",
        }
        return f"{field.name}: {containers.get(field.shape, value)} | None = ..."
