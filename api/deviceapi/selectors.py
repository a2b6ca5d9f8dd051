"""Label and field selectors, with Kubernetes' grammar."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cachetools
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from deviceapi.errors import Invalid
from deviceapi.internal.codec.descriptors import is_repeated, is_time
from deviceapi.internal.codec.names import check_label_value, check_qualified_name
from deviceapi.internal.fleet.mirror_fields import mirror_fields
from deviceapi.internal.runtime.arguments import check_type
from deviceapi.internal.runtime.text import quote
from deviceapi.runtime import Kind

__all__ = ["matches_labels"]

MAX_SELECTOR_LENGTH = 4096
_LABEL_SELECTOR = "a str such as 'pool=a'"

_LABEL_TERM = re.compile(
    r"""\s*+(?:
        !\s*+(?P<absent>[^\s!=<>(),]++)
      | (?P<key>[^\s!=<>(),]++)
        (?: \s*+(?P<operator>==?|!=|<|>)\s*+(?P<value>[^\s!=<>(),]*+)
          | \s++(?P<set_operator>in|notin)\s*+\((?P<values>[^()]*+)\)
        )?
    )\s*+(?:,(?!\s*+\Z)|\Z)""",
    re.VERBOSE,
)
_FIELD_TERM = re.compile(r",*+(?P<path>[^!=,]++)(?P<operator>==?+|!=)(?P<value>(?:\\[\\,=]|[^\\,=])*+)(?:,++|\Z)")
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_SELECTABLE = {
    FieldDescriptor.CPPTYPE_STRING,
    FieldDescriptor.CPPTYPE_BOOL,
    FieldDescriptor.CPPTYPE_ENUM,
    FieldDescriptor.CPPTYPE_INT32,
    FieldDescriptor.CPPTYPE_INT64,
    FieldDescriptor.CPPTYPE_UINT32,
    FieldDescriptor.CPPTYPE_UINT64,
}

_LabelTest = Callable[[Mapping[str, str]], bool]


def matches_labels(selector: str, labels: Mapping[str, str]) -> bool:
    """Returns whether the labels match a selector such as `pool in (a, b),!spare`. A malformed one raises `Invalid`."""
    check_type("label_selector", selector, str, _LABEL_SELECTOR)
    return all(test(labels) for test in _parse_labels(selector))


@dataclass(frozen=True)
class _FieldTest:
    """This is one term of a field selector. Calling it tests an object."""

    path: str
    attributes: tuple[str, ...]
    default: object
    optional: bool
    """An optional field that is not set is empty, not zero."""
    value: str
    equal: bool

    def __call__(self, obj: Any) -> bool:
        holder = None
        for attribute in self.attributes:
            holder = obj
            obj = getattr(obj, attribute, None)
        if obj is None or (self.optional and isinstance(holder, Message) and not holder.HasField(self.attributes[-1])):
            obj = "" if self.optional else self.default
        if isinstance(obj, int):  # A dataclass's enum prints as its name, and a wire message's as its number.
            obj = str(obj).lower() if isinstance(obj, bool) else int(obj)
        return (str(obj) == self.value) == self.equal


@dataclass(frozen=True)
class _MirrorFieldTest:
    """This is a term on a field that only the object's mirror in the cluster has, such as status.summary.ready."""

    path: str
    read: Callable[[Any], str]
    value: str
    equal: bool

    def __call__(self, obj: Any) -> bool:
        return (self.read(obj) == self.value) == self.equal


class Selector:
    """A selector combines the label and field selectors of a list or watch. It tests dataclasses and wire messages."""

    def __init__(self, kind: Kind, labels: str = "", fields: str = "") -> None:
        check_type("label_selector", labels, str, _LABEL_SELECTOR)
        check_type("field_selector", fields, str, "a str such as 'metadata.name=a'")
        self.labels = labels
        self.fields = fields
        self._label_tests = _parse_labels(labels)
        self._field_tests = _parse_fields(kind, fields)
        self.selects_all = not (self._label_tests or self._field_tests)

    @property
    def paths(self) -> set[str]:
        """The paths of the fields that it tests."""
        return {test.path for test in self._field_tests}

    @property
    def equalities(self) -> dict[str, str]:
        """The values that fields must have, by their paths."""
        return {test.path: test.value for test in self._field_tests if test.equal}

    def matches(self, obj: Any) -> bool:
        if self.selects_all:
            return True
        labels = obj.metadata.labels
        return all(test(labels) for test in self._label_tests) and all(test(obj) for test in self._field_tests)


def _terms(pattern: re.Pattern[str], selector: str, what: str, examples: str) -> Iterator[re.Match[str]]:
    if len(selector) > MAX_SELECTOR_LENGTH:
        raise Invalid(f"the {what} has {len(selector)} characters; the limit is {MAX_SELECTOR_LENGTH}")
    rest = selector.strip()
    while rest:
        term = pattern.match(rest)
        if not term:
            raise Invalid(f"the {what} cannot be read from {quote(rest)}; terms look like {examples}")
        yield term
        rest = rest[term.end() :]


@cachetools.cached(cachetools.LRUCache(64), lock=threading.Lock())
def _parse_labels(selector: str) -> tuple[_LabelTest, ...]:
    examples = "key=value, key!=value, key in (a,b), key notin (a,b), key>1, key or !key"
    return tuple(map(_label_test, _terms(_LABEL_TERM, selector, "label selector", examples)))


def _label_test(term: re.Match[str]) -> _LabelTest:
    key = term["key"] or term["absent"]
    operator = term["operator"] or term["set_operator"]
    check_qualified_name(key, "the label selector's key")
    if not operator:
        wanted = not term["absent"]
        return lambda labels: (key in labels) == wanted
    values = {value.strip() for value in (term["value"] or term["values"] or "").split(",")}
    for value in values:
        check_label_value(value, "the label selector's value")
    if operator in ("<", ">"):
        if not _INTEGER.fullmatch(term["value"]):
            raise Invalid(f"the label selector's {operator} needs a whole number, not {quote(term['value'])}")
        bound = int(term["value"])
        sign = 1 if operator == ">" else -1
        return lambda labels: bool(_INTEGER.fullmatch(labels.get(key, ""))) and (int(labels[key]) - bound) * sign > 0
    among = operator not in ("!=", "notin")
    return lambda labels: (labels.get(key) in values) == among


@cachetools.cached(cachetools.LRUCache(64), lock=threading.Lock())
def _parse_fields(kind: Kind, selector: str) -> tuple[_FieldTest | _MirrorFieldTest, ...]:
    terms = _terms(_FIELD_TERM, selector, "field selector", "metadata.name=value or spec.uuid!=value")
    return tuple(_field_test(kind, term) for term in terms)


def _field_test(kind: Kind, term: re.Match[str]) -> _FieldTest | _MirrorFieldTest:
    path = term["path"].strip()
    value = re.sub(r"\\(.)", r"\1", term["value"])
    equal = term["operator"] != "!="
    if read := mirror_fields(kind).get(path):
        return _MirrorFieldTest(path, read, value, equal)
    holder: Descriptor | None = kind.message.DESCRIPTOR
    attributes = []
    for step in path.split("."):
        field = next((field for field in holder.fields if field.json_name == step), None) if holder else None
        if field is None or is_repeated(field):
            raise Invalid(f"the field selector names {quote(path)}, which is not a single field of a {kind.name}")
        attributes.append(field.name)
        holder = field.message_type if field.message_type and not is_time(field.message_type) else None
    assert field is not None
    if field.cpp_type not in _SELECTABLE or field.type == field.TYPE_BYTES:
        raise Invalid(
            f"the field selector names {quote(path)}, which is not a string, an integer, an enum or a boolean"
        )
    if field.enum_type and not _INTEGER.fullmatch(value) and (value or not field.has_presence):
        numbers = {each.name: each.number for each in field.enum_type.values}
        if value not in numbers:
            raise Invalid(f"the field selector's {quote(path)} cannot be {quote(value)}; use {', '.join(numbers)}")
        value = str(numbers[value])
    return _FieldTest(path, tuple(attributes), field.default_value, field.has_presence, value, equal)
