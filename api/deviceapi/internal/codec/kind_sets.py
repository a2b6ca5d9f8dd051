"""Converts kinds to and from protobuf descriptors, for a server or a client that lacks their generated code."""

import re
from collections import defaultdict
from collections.abc import Iterable

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from deviceapi.errors import Invalid
from deviceapi.internal.codec.descriptors import is_repeated
from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import BUILT_IN_PACKAGE
from deviceapi.runtime import POOL, Kind
from deviceapi.wire.device_v1alpha1 import KindColumn, KindDescription, KindSet, KindSets

# A kind's .proto files may import only these, and each other.
_SHARED_FILES = (
    *(f"google/protobuf/{name}.proto" for name in ("duration", "empty", "timestamp")),
    "device/v1alpha1/meta.proto",
)
_RESERVED_PACKAGES = (f"{BUILT_IN_PACKAGE}.", "grpc.")


def describe_kinds(kinds: Iterable[Kind]) -> KindSets:
    """Describes the kinds that are not built in."""
    by_pool = defaultdict(list)
    for kind in kinds:
        if not kind.service.startswith(_RESERVED_PACKAGES):
            by_pool[kind.pool].append(kind)
    return KindSets(sets=map(_describe, by_pool.values()))


def _describe(kinds: Iterable[Kind]) -> KindSet:
    described = KindSet()
    files = dict[bytes, None]()

    def add_with_imports(file: FileDescriptor) -> None:
        if file.name not in _SHARED_FILES:
            for imported in file.dependencies:
                add_with_imports(imported)
            files[file.serialized_pb] = None

    for kind in kinds:
        add_with_imports(kind.pool.FindServiceByName(kind.service).file)
        described.kinds.add(
            group=kind.group,
            version=kind.version,
            message=kind.message.DESCRIPTOR.full_name,
            plural=kind.plural,
            namespaced=kind.namespaced,
            mirrored=kind.mirrored,
            columns=[KindColumn(heading=heading, json_path=path) for heading, path in kind.columns],
            service=kind.service,
            rpcs=kind.rpc_names,
            field=kind.field,
        )
    described.files.extend(files)
    return described


def load_kinds(described: KindSet) -> list[Kind]:
    """Loads the kinds into a new descriptor pool, since a pool's files can never be replaced. Raises Invalid."""
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in (*(POOL.FindFileByName(name).serialized_pb for name in _SHARED_FILES), *described.files):
            pool.AddSerializedFile(file)
        return [_kind(each, pool) for each in described.kinds]
    except (TypeError, KeyError, DecodeError) as error:
        raise Invalid(f"its descriptors do not load: {error}") from None


def _kind(described: KindDescription, pool: descriptor_pool.DescriptorPool) -> Kind:
    resource = f"{described.plural}.{described.version}.{described.group}"
    if not re.fullmatch(r"[a-z0-9]+\.[a-z0-9]+(\.[a-z0-9-]+)+", resource) or len(resource) > 253:
        raise Invalid(f"{quote(resource)} is not PLURAL.VERSION.GROUP")
    if described.service.startswith(_RESERVED_PACKAGES):
        raise Invalid(f"{described.service} is in a package of the server's own")
    message = pool.FindMessageTypeByName(described.message)
    if _field_type(message, "metadata") != pool.FindMessageTypeByName(f"{BUILT_IN_PACKAGE}.ObjectMeta"):
        raise Invalid(f"{message.name} has no ObjectMeta")
    status = _field_type(message, "status")
    condition = pool.FindMessageTypeByName(f"{BUILT_IN_PACKAGE}.Condition")
    kind = Kind(
        group=described.group,
        version=described.version,
        name=message.name,
        plural=described.plural,
        namespaced=described.namespaced,
        mirrored=described.mirrored,
        columns=tuple((column.heading, column.json_path) for column in described.columns),
        has_conditions=status is not None and _field_type(status, "conditions", repeated=True) == condition,
        message=GetMessageClass(message),
        field=described.field,
        service=described.service,
        rpc_names=dict(described.rpcs),
        pool=pool,
    )
    if len({rpc.path for rpc in kind.rpcs.values()}) < max(len(kind.rpcs), 1):
        raise Invalid(f"{message.name} needs verbs, each with an RPC of its own")
    holders = [rpc.request for verb, rpc in kind.rpcs.items() if verb in ("create", "update", "update_status")]
    holders += [rpc.response for verb, rpc in kind.rpcs.items() if verb == "get"]
    if any(_field_type(each.DESCRIPTOR, kind.field) != message for each in holders):
        raise Invalid(f"the RPCs of {message.name} do not hold it in the field {quote(kind.field)}")
    return kind


def _field_type(message: Descriptor, name: str, *, repeated: bool = False) -> Descriptor | None:
    """Returns the message type of the named field, or None if there is no such field of that shape."""
    field = message.fields_by_name.get(name)
    return field.message_type if field and is_repeated(field) == repeated else None
