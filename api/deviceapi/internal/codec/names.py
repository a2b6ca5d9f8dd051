"""Kubernetes' rules for names, which validation and selectors share."""

import re

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import quote

_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_WORD_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_NAME_CHARACTERS = "A-Za-z0-9_.-"
_LONGEST_NAME = 253

_NAME = re.compile(f"[{_NAME_CHARACTERS}]{{1,{_LONGEST_NAME}}}")
_NAMESPACE = re.compile(_DNS_LABEL)
_LABEL_VALUE = re.compile(f"(?:{_WORD})?")
_QUALIFIED = re.compile(rf"(?:(?=[^/]{{1,253}}/){_DNS_LABEL}(?:\.{_DNS_LABEL})*/)?{_WORD}")


def check_name(name: str, field: str) -> None:
    if not _NAME.fullmatch(name):
        raise Invalid(f"{field}: {quote(name)} must be 1 to {_LONGEST_NAME} letters, digits, '-', '_' and '.'")


def name_from(text: str) -> str:
    """Cuts the text to a name's length, with '-' for each character that a name cannot have."""
    return re.sub(f"[^{_NAME_CHARACTERS}]", "-", text[:_LONGEST_NAME])


def check_namespace(namespace: str, field: str) -> None:
    if not _NAMESPACE.fullmatch(namespace):
        raise Invalid(f"{field}: {quote(namespace)} must be a DNS label: up to 63 lower-case letters, digits and '-'")


def check_qualified_name(name: str, field: str) -> None:
    """Checks the form that a label's key, an annotation's key and a condition's type must have."""
    if not _QUALIFIED.fullmatch(name):
        raise Invalid(f"{field}: {quote(name)} must be {_WORD_RULE}, after an optional prefix such as example.com/")


def check_label_value(value: str, field: str) -> None:
    if not _LABEL_VALUE.fullmatch(value):
        raise Invalid(f"{field}: {quote(value)} must be empty or {_WORD_RULE}")
