"""The base classes and helpers of generated dataclasses.

Users need only `Object`, to annotate code that takes any kind. A "wire" message is the protobuf message that a
dataclass is converted to and from.
"""

import dataclasses
import datetime
import functools
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, overload

import betterproto2
from google.protobuf import duration_pb2, timestamp_pb2
from google.protobuf.message import Message as WireMessage
from google.protobuf.unknown_fields import UnknownFieldSet

from deviceapi.internal.runtime.arguments import wrong_type
from deviceapi.keys import ObjectKey, key_of
from deviceapi.runtime import Kind

if TYPE_CHECKING:
    from deviceapi.v1alpha1 import ObjectMeta

__all__ = ["Object"]

T = TypeVar("T")

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_ENCODING_ERRORS = (AttributeError, OverflowError, TypeError, ValueError)

Enum = betterproto2.Enum
blank = object.__new__
unknown_fields = UnknownFieldSet


class Message(betterproto2.Message):
    """This betterproto2 message parses through protobuf's C parser and generated converters, which is much faster."""

    _wire_class: ClassVar[type[Any]]

    @classmethod
    @abstractmethod
    def _from_wire(cls, wire: Any) -> Any: ...

    @abstractmethod
    def _to_wire(self, wire: Any) -> None: ...

    @abstractmethod
    def _copy(self) -> Any: ...

    @classmethod
    def parse(cls, data: bytes) -> Self:
        parsed: Self = cls._from_wire(cls._wire_class.FromString(data))
        return parsed

    def __bytes__(self) -> bytes:
        encoded: bytes = to_wire(self).SerializeToString(deterministic=True)
        return encoded

    def __deepcopy__(self, _: Any = None) -> Self:
        copied: Self = self._copy()
        return copied

    def __copy__(self, _: Any = None) -> Self:
        copied = blank(type(self))
        vars(copied).update(vars(self))
        return copied


class Object(Message):
    """This is the base class of every kind's objects, such as `Gpu`."""

    _kind: ClassVar[Kind]

    if TYPE_CHECKING:
        metadata: ObjectMeta

    @staticmethod
    @abstractmethod
    def _list_from_wire(wire: Any) -> Any: ...

    @property
    def key(self) -> ObjectKey:
        """The name and namespace that look this object up."""
        return key_of(self)


class ObjectList(Message, Generic[T]):
    """This is the base class of every kind's list, such as `GpuList`. It can be read like the list in its `items`."""

    if TYPE_CHECKING:
        items: list[T]

    def __len__(self) -> int:
        return len(self.items)

    def __bool__(self) -> bool:
        # betterproto2 calls a message true if any field is set, and even an empty list has a resource version.
        return bool(self.items)

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        return self.items[index]


def to_wire(message: Message) -> Any:
    """Converts a dataclass. If one of its fields cannot be, the error has that field's path."""
    wire = message._wire_class()
    try:
        message._to_wire(wire)
    except _ENCODING_ERRORS as error:
        raise _bad_field(message, type(message).__name__) or error from None
    return wire


def _bad_field(message: Message, path: str) -> Exception | None:
    """Finds the field that cannot be converted, by converting each alone. protobuf's own errors name none."""
    for field in dataclasses.fields(message):  # type: ignore[arg-type]
        value = getattr(message, field.name)
        if not (error := _error_of(message, field.name, value)):
            continue
        place = f"{path}.{field.name}"
        # Generated modules import under private aliases, and each type of `_health` is a string.
        wanted = re.sub(r"\b_\w+\.", "", re.sub(r"_health\.\w+", "str", str(field.type)))
        for part_place, part_type, part, alone in _parts(value, place, wanted):
            if part_error := _error_of(message, field.name, alone):
                return _explain(part_error, part, part_place, part_type)
        return _explain(error, value, place, wanted)
    return None


def _parts(value: object, place: str, wanted: str) -> Iterator[tuple[str, str, object, object]]:
    """Yields each item of a list or dict: its path, its wanted type, itself, and a container that has only it."""
    if isinstance(value, list | tuple) and wanted.startswith("list["):
        for index, item in enumerate(value):
            yield f"{place}[{index}]", wanted[len("list[") : -1], item, [item]
    elif isinstance(value, Mapping) and wanted.startswith("dict["):
        key_type, item_type = wanted[len("dict[") : -1].split(", ")
        for key, item in value.items():
            if isinstance(key, str) == (key_type == "str"):
                yield f"{place}[{key!r}]", item_type, item, {key: item}
            else:
                yield f"each key of {place}", key_type, key, {key: item}


def _error_of(message: Message, field: str, value: object) -> Exception | None:
    alone = type(message)()
    setattr(alone, field, value)
    try:
        alone._to_wire(alone._wire_class())
    except _ENCODING_ERRORS as error:
        return error
    return None


def _explain(error: Exception, value: object, place: str, wanted: str) -> Exception:
    if isinstance(value, Message) and type(value).__name__ == wanted.removesuffix(" | None"):
        return _bad_field(value, place) or ValueError(f"{place}: {error}")
    if isinstance(error, ValueError | OverflowError):
        return ValueError(f"{place}: {error}")
    return wrong_type(place, value, f"of the type {wanted}")


def strings(values: list[str]) -> list[str]:
    """Refuses one string in place of a list, which protobuf would split into its characters."""
    if isinstance(values, str):
        raise TypeError("a list of strings is needed")
    return values


def message_field(number: int, default_factory: Callable[[], Any]) -> Any:
    """Declares a field that defaults to an empty message, where betterproto2's own would default to None."""
    metadata = betterproto2.field(number, betterproto2.TYPE_MESSAGE).metadata
    return dataclasses.field(default_factory=default_factory, metadata=metadata)


def unknown_bytes(wire: WireMessage) -> bytes:
    """Serializes the fields that our schema does not know, so that a read-modify-write keeps them."""
    rest = type(wire).FromString(wire.SerializeToString())
    for field, _ in rest.ListFields():
        rest.ClearField(field.name)
    return rest.SerializeToString()


def check_oneof(group: str, /, **members: object) -> None:
    given = [name for name, value in members.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} are both set, but {group} takes only one")


def read_duration(wire: duration_pb2.Duration) -> datetime.timedelta:
    return datetime.timedelta(0, wire.seconds, wire.nanos // 1000)


def write_duration(value: datetime.timedelta, wire: duration_pb2.Duration) -> None:
    wire.FromTimedelta(value)


def read_timestamp(wire: timestamp_pb2.Timestamp) -> datetime.datetime:
    return _time_at(wire.seconds, wire.nanos)


# Most of an object's times repeat in each of its versions. This is not cachetools, whose look-up would cost more than
# making a new datetime.
@functools.lru_cache(4096)
def _time_at(seconds: int, nanos: int) -> datetime.datetime:
    return _EPOCH + datetime.timedelta(0, seconds, nanos // 1000)


def write_timestamp(value: datetime.datetime, wire: timestamp_pb2.Timestamp) -> None:
    if value.tzinfo is None:
        raise ValueError(f"the time {value} has no time zone; use one such as datetime.now(UTC)")
    since_epoch = value - _EPOCH
    wire.seconds = since_epoch.days * 86_400 + since_epoch.seconds
    wire.nanos = since_epoch.microseconds * 1000


class _Wrapper:
    """A wrapper lets betterproto2's own `load`, `to_dict` and `from_dict` handle a datetime or timedelta field."""

    _wire_class: ClassVar[type[Any]]
    read: ClassVar[Callable[[Any], Any]]
    write: ClassVar[Callable[[Any, Any], None]]

    def __init__(self) -> None:
        self.wire = self._wire_class()

    @classmethod
    def from_wrapped(cls, value: Any) -> Self:
        new = cls()
        cls.write(value, new.wire)
        return new

    @classmethod
    def parse(cls, data: bytes) -> Self:
        new = cls()
        new.wire.ParseFromString(data)
        return new

    @classmethod
    def from_dict(cls, text: str, **_: object) -> Self:
        new = cls()
        new.wire.FromJsonString(text)
        return new

    def to_wrapped(self) -> Any:
        return type(self).read(self.wire)

    def to_dict(self, **_: object) -> Any:
        return self.wire.ToJsonString()

    def __bytes__(self) -> bytes:
        return bytes(self.wire.SerializeToString())


class Timestamp(_Wrapper):
    _wire_class = timestamp_pb2.Timestamp
    read = read_timestamp
    write = write_timestamp


class Duration(_Wrapper):
    _wire_class = duration_pb2.Duration
    read = read_duration
    write = write_duration
