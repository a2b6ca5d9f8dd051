"""The descriptor pool, and the descriptions of kinds and RPCs, that generated wire modules use. It is not for users."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from google.protobuf import descriptor_pool, duration_pb2, empty_pb2, message_factory, timestamp_pb2

__all__ = ["Kind", "add_file", "message_class"]

# In protobuf's default pool, a user's own copy of NVIDIA's or the kubelet's schema would collide with ours.
POOL = descriptor_pool.DescriptorPool()
_NO_SIDE_EFFECTS = 1  # A value of MethodOptions.IdempotencyLevel.

# Raise this, and the number in the generator's wire.py.j2, with any change that breaks packages generated earlier.
# Those call this module, `deviceapi.objects` and `deviceapi_client.runtime`, including private names.
CODE_FORMAT = 1


def add_file(serialized: bytes, *, code_format: int = 1) -> None:
    """Adds a serialized FileDescriptorProto to our pool.

    Every generated package calls this first, so it raises ImportError for a package that this runtime cannot run.
    """
    if code_format != CODE_FORMAT:
        raise ImportError(
            f"this package was generated in format {code_format}, but the installed node-device-api needs format "
            f"{CODE_FORMAT}; regenerate it with the installed device-codegen"
        )
    POOL.AddSerializedFile(serialized)


def message_class(full_name: str) -> type[Any]:
    """Returns the class of a message in our pool."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


for _module in (duration_pb2, empty_pb2, timestamp_pb2):
    POOL.AddSerializedFile(_module.DESCRIPTOR.serialized_pb)


@dataclass(frozen=True)
class Rpc:
    """This describes one gRPC method of a kind's service."""

    service: str
    name: str
    request: type[Any]
    response: type[Any]
    streams: bool
    is_query: bool = False
    """Whether it is a custom RPC that only reads: a `+genclient:query`."""

    @cached_property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


def find_rpc(service: str, name: str, pool: descriptor_pool.DescriptorPool = POOL) -> Rpc:
    method = pool.FindServiceByName(service).methods_by_name[name]
    request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    is_query = method.GetOptions().idempotency_level == _NO_SIDE_EFFECTS
    return Rpc(service, name, request, response, method.server_streaming, is_query)


@dataclass(frozen=True, eq=False, kw_only=True)
class Kind:
    """This describes one kind, with all that the generic client, store and service need to know about it."""

    group: str
    version: str
    name: str
    plural: str
    namespaced: bool
    mirrored: bool = False
    """Whether device-agent mirrors its objects to the cluster."""
    columns: tuple[tuple[str, str], ...] = ()
    """The heading and the JSON path of each further column in a table of its objects."""
    has_conditions: bool
    message: type[Any]
    field: str
    """The name of the field that holds the object in requests and responses. A list is in `{field}_list`."""
    service: str
    rpc_names: Mapping[str, str]
    """The name of each verb's RPC."""
    pool: descriptor_pool.DescriptorPool = POOL

    @cached_property
    def rpcs(self) -> Mapping[str, Rpc]:
        return {verb: find_rpc(self.service, name, self.pool) for verb, name in self.rpc_names.items()}

    @property
    def api_version(self) -> str:
        """The `apiVersion` of its manifests."""
        return f"{self.group}/{self.version}"

    @cached_property
    def resource(self) -> str:
        """The kind's unique name, under which its objects are stored, such as gpus.v1alpha1.device.nvidia.com."""
        return f"{self.plural}.{self.version}.{self.group}"

    def has_field(self, name: str) -> bool:
        """Returns whether its objects have this top-level field, such as spec or status."""
        return name in self.message.DESCRIPTOR.fields_by_name
