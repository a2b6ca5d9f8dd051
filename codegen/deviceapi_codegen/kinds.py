"""Finds the kinds among a file's messages, and works out the RPCs of each."""

import keyword
import re
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto

from deviceapi_codegen.compiler import Place, SourceFile
from deviceapi_codegen.markers import PACKAGE, Marker, read_markers

META_PACKAGE = "nvidia.nvsentinel.v1alpha1"
_VERBS = ("get", "list", "watch", "create", "update", "updateStatus", "patch", "delete")


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def plural(name: str) -> str:
    if re.search(r"[^aeiou]y$", name):
        return name[:-1] + "ies"
    return name + ("es" if re.search(r"(s|x|z|ch|sh)$", name) else "s")


# A custom RPC of one of these names would replace a part of the generated client or binding.
_TAKEN_METHOD_NAMES = {
    *map(snake_case, _VERBS),
    *("watch_batches", "set_condition", "remove_condition", "wait_for", "kind", "namespace", "further"),
    *("add_finalizer", "remove_finalizer", "objects", "has_room_for"),
    *(f"admit_{hook}" for hook in ("create", "update", "condition", "delete")),
    *keyword.kwlist,
}
_TAKEN_HEADINGS = ("namespace", "name", "node", "ready", "reason", "age")


@dataclass(frozen=True)
class Rpc:
    """This is one `rpc` line of a kind's generated service."""

    verb: str
    name: str
    request: str
    response: str
    streams: bool = False
    is_query: bool = False


@dataclass(frozen=True)
class CustomRpc:
    """This is an RPC on one object that a marker adds."""

    name: str
    description: str
    proto_file: str
    """The file that declares its input or output, if it has one."""

    @property
    def verb(self) -> str:
        return snake_case(self.name)


@dataclass(frozen=True)
class Method(CustomRpc):
    """A method may write. It comes from `+genclient:method=Name[,input=Message] What it does.`"""

    input: str


@dataclass(frozen=True)
class Query(CustomRpc):
    """A query only reads. It comes from `+genclient:query=Name,output=Message What it tells.`"""

    output: str


@dataclass(frozen=True)
class Kind:
    """This is a message marked `+genclient`, with the names and the RPCs that the templates need for it."""

    file: SourceFile
    name: str
    plural: str
    group: str
    namespaced: bool
    mirrored: bool
    verbs: frozenset[str]
    has_conditions: bool
    methods: list[Method]
    queries: list[Query]
    expansions: list[str]
    """Dotted names of hand-written classes that the typed client also inherits."""
    columns: dict[str, str]
    """The JSON path of each further column that kubectl shows of a mirror, by its heading."""

    @property
    def package(self) -> str:
        return self.file.descriptor.package

    @property
    def version(self) -> str:
        return self.package.rpartition(".")[2]

    @property
    def field(self) -> str:
        return snake_case(self.name)

    @property
    def constant(self) -> str:
        return f"{self.field.upper()}_KIND"

    @property
    def attribute(self) -> str:
        return snake_case(self.plural)

    @property
    def service_import_name(self) -> str:
        return Path(self.file.descriptor.name).with_name(f"{self.field}_service.proto").as_posix()

    @property
    def service_imports(self) -> list[str]:
        needed = {self.file.descriptor.name, *(each.proto_file for each in (*self.methods, *self.queries))}
        return sorted(needed - {""})

    @property
    def service_path(self) -> Path:
        return self.file.path.with_name(f"{self.field}_service.proto")

    @property
    def rpcs(self) -> list[Rpc]:
        one = self.name
        many = self.plural

        def rpc(verb: str, name: str, response: str = one) -> Rpc:
            return Rpc(verb, name, f"{name}Request", response)

        status = [rpc("update_status", f"Update{one}Status")]
        if self.has_conditions:
            status += [rpc("set_condition", f"Set{one}Condition"), rpc("remove_condition", f"Remove{one}Condition")]
        by_verb = {
            "get": [rpc("get", f"Get{one}", f"Get{one}Response")],
            "list": [rpc("list", f"List{many}", f"List{many}Response")],
            "watch": [
                Rpc("watch", f"Watch{many}", f"Watch{many}Request", f"Watch{many}Response", streams=True),
                Rpc("watch_batches", f"Watch{one}Batches", f"Watch{many}Request", f"{one}EventBatch", streams=True),
            ],
            "create": [rpc("create", f"Create{one}")],
            "update": [rpc("update", f"Update{one}")],
            "updateStatus": status,
            "patch": [rpc("patch", f"Patch{one}")],
            "delete": [rpc("delete", f"Delete{one}", "google.protobuf.Empty")],
        }
        custom = [Rpc(method.verb, method.name, f"{one}{method.name}Request", one) for method in self.methods]
        custom += [
            Rpc(query.verb, query.name, f"{one}{query.name}Request", f"{self.package}.{query.output}", is_query=True)
            for query in self.queries
        ]
        return [rpc for verb in _VERBS if verb in self.verbs for rpc in by_verb[verb]] + custom


def find_kinds(files: list[SourceFile]) -> list[Kind]:
    markers = [(file, read_markers(file)) for file in files]
    groups = [marker for _, found in markers for marker in found.pop(PACKAGE, [])]
    for marker in groups:
        if not re.fullmatch(r"[a-z][a-z0-9-]*(\.[a-z0-9-]+)*", marker.value):
            raise marker.error(f"the group {marker.value!r} must be a DNS name, such as widgets.example.com")
        if marker.value != groups[0].value:
            raise marker.error(f"the group is already {groups[0].value}, at {groups[0].origin}")
    messages = {f".{file.descriptor.package}.{m.name}": m for file in files for m in file.descriptor.message_type}
    return [
        _read_kind(file, files, place, on_message, groups[0].value if groups else "", messages)
        for file, found in markers
        for place, on_message in found.items()
    ]


def _read_kind(
    file: SourceFile,
    files: list[SourceFile],
    place: Place,
    markers: list[Marker],
    group: str,
    messages: dict[str, DescriptorProto],
) -> Kind:
    message = file.descriptor.message_type[place[1]]
    marked = {marker.name: marker for marker in markers}
    if "genclient" not in marked:
        raise markers[0].error(f"+{markers[0].name} needs +genclient beside it")
    *domain, version = file.descriptor.package.split(".")
    if not domain or not re.fullmatch(r"v\d+((alpha|beta)\d+)?", version):
        raise file.error(PACKAGE, "a kind's package must end in its version, such as example.widgets.v1")

    fields = {field.name: field for field in message.field}
    verbs = _read_verbs(marked)
    # A write changes a spec or a status. A kind that clients only read needs neither.
    is_free_form = verbs <= {"get", "list", "watch"}
    for index, field in enumerate(message.field):
        is_one_message = field.type == field.TYPE_MESSAGE and not _repeats(field) and not field.HasField("oneof_index")
        if not (is_one_message if field.name in ("metadata", "spec", "status") else is_free_form):
            raise file.error(
                (*place, DescriptorProto.FIELD_FIELD_NUMBER, index),
                f"a kind holds only the plain message fields metadata, spec and status; move {field.name} into one",
            )
    if "metadata" not in fields or fields["metadata"].type_name != f".{META_PACKAGE}.ObjectMeta":
        raise file.error(place, f"{message.name} needs the field '{META_PACKAGE}.ObjectMeta metadata'")

    if "status" not in fields or "genclient:noStatus" in marked:
        verbs.discard("updateStatus")
    homes = {each.name: other.descriptor.name for other in files for each in other.descriptor.message_type}
    status = messages.get(fields["status"].type_name) if "status" in fields else None
    kind = Kind(
        file=file,
        name=message.name,
        plural=_read_plural(message.name, marked.get("resourceName")),
        group=group or ".".join(reversed(domain)).replace("_", "-").lower(),
        namespaced="genclient:nonNamespaced" not in marked,
        mirrored="genclient:mirrored" in marked,
        verbs=frozenset(verbs),
        has_conditions=status is not None and any(map(_is_conditions, status.field)),
        methods=[_read_method(marker, homes) for marker in markers if marker.name == "genclient:method"],
        queries=[_read_query(marker, homes) for marker in markers if marker.name == "genclient:query"],
        expansions=[_read_expansion(marker) for marker in markers if marker.name == "genclient:expansion"],
        columns=dict(_read_column(each, message, messages) for each in markers if each.name == "genclient:column"),
    )
    if kind.columns and not kind.mirrored:
        raise marked["genclient:column"].error("only a mirror has columns; add +genclient:mirrored")
    if kind.mirrored:
        _check_mirrored(kind, marked["genclient:mirrored"], message, messages)
    return kind


def _check_mirrored(kind: Kind, marker: Marker, message: DescriptorProto, messages: dict[str, DescriptorProto]) -> None:
    """Refuses a kind that the agent could not read, or that a cluster could not hold."""
    if not kind.verbs >= {"get", "list", "watch"}:
        raise marker.error("a mirrored kind needs the verbs get, list and watch")
    if "." not in kind.group or f".{kind.group}".endswith((".k8s.io", ".kubernetes.io")):
        raise marker.error(
            f"Kubernetes does not take the group {kind.group!r} for a definition; "
            "put one of your own above the package, as in // +groupName=widgets.example.com"
        )
    if not re.fullmatch(r"[A-Za-z0-9]{1,59}", kind.name):
        raise marker.error("a mirrored kind's name may have only letters and digits, and up to 59 of them")
    added = {"metadata": "", "spec": "nodeName", "status": "summary"}
    for part in message.field:
        if part.name not in added:
            raise marker.error(f"a mirrored kind holds only metadata, spec and status; move {part.name} into one")
        for field in messages[part.type_name].field if part.type_name in messages else ():
            if field.json_name == added[part.name]:
                raise marker.error(f"the agent fills in a mirror's {part.name}.{field.json_name}; rename that field")


def _repeats(field: FieldDescriptorProto) -> bool:
    return field.label == field.LABEL_REPEATED


def _is_conditions(field: FieldDescriptorProto) -> bool:
    return field.name == "conditions" and field.type_name == f".{META_PACKAGE}.Condition" and _repeats(field)


def _read_verbs(marked: dict[str, Marker]) -> set[str]:
    def listed(marker: Marker) -> set[str]:
        verbs = {verb.strip() for verb in marker.value.split(",")}
        if unknown := sorted(verbs.difference(_VERBS)):
            raise marker.error(f"unknown verb {unknown[0]!r}; the verbs are {', '.join(_VERBS)}")
        return verbs

    only = marked.get("genclient:onlyVerbs")
    skip = marked.get("genclient:skipVerbs")
    return (listed(only) if only else set(_VERBS)) - (listed(skip) if skip else set())


def _read_plural(name: str, marker: Marker | None) -> str:
    if marker is None:
        return plural(name)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*", marker.value):
        raise marker.error(f"the plural {marker.value!r} must be one word, such as Chassis")
    return marker.value[0].upper() + marker.value[1:]


def _read_method(marker: Marker, homes: dict[str, str]) -> Method:
    name, input_name, description = _read_signature(marker, homes, "input")
    return Method(name, description, homes.get(input_name, ""), input_name)


def _read_query(marker: Marker, homes: dict[str, str]) -> Query:
    name, output, description = _read_signature(marker, homes, "output")
    if not output:
        raise marker.error(f"the query {name} needs an output, as in {name},output=Message")
    return Query(name, description, homes[output], output)


def _read_signature(marker: Marker, homes: dict[str, str], role: str) -> tuple[str, str, str]:
    """Returns the RPC's name, the name of its input or output message (as `role` says), and its description."""
    signature, _, description = marker.value.partition(" ")
    name, _, message_name = signature.partition(f",{role}=")
    if not re.fullmatch(r"[A-Z][A-Za-z0-9]*", name) or snake_case(name) in _TAKEN_METHOD_NAMES:
        raise marker.error(
            f"the method {name!r} needs a CamelCase name of its own, such as Reset or Reset,{role}=Terms"
        )
    if message_name and message_name not in homes:
        raise marker.error(f"the {role} {message_name!r} is not a top-level message of these files")
    return name, message_name, description.strip() or f"Calls {name} on one object."


def _read_column(marker: Marker, kind: DescriptorProto, messages: dict[str, DescriptorProto]) -> tuple[str, str]:
    heading, _, path = (part.strip() for part in marker.value.partition(","))
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", heading) or not path.startswith(("spec.", "status.")):
        raise marker.error("a column needs a heading and a field of the spec or the status, as in Gpus,spec.gpus")
    if heading.lower() in _TAKEN_HEADINGS:
        raise marker.error(f"kubectl or device-ctl has the column {heading} already; choose another heading")
    holder: DescriptorProto | None = kind
    json_path = ""
    for name in path.split("."):
        field = next((each for each in holder.field if name in (each.name, each.json_name)), None) if holder else None
        if field is None:
            raise marker.error(f"{kind.name} has no field {path}")
        json_path += f".{field.json_name}"
        holder = None if _repeats(field) else messages.get(field.type_name)
    return heading, json_path


def _read_expansion(marker: Marker) -> str:
    if "." not in marker.value or not all(part.isidentifier() for part in marker.value.split(".")):
        raise marker.error(f"the expansion {marker.value!r} must be a class's dotted name, such as mine.extras.Helpers")
    return marker.value
