"""Parsers for a setting's value, which is text from a flag or variable, or a YAML value from the config file.

Each raises ValueError with a phrase that the caller puts after the setting's name and origin.
"""

import grp
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from deviceapi.errors import Invalid
from deviceapi.internal.codec.names import check_qualified_name
from deviceapi.internal.runtime import addresses
from deviceapi.internal.runtime.addresses import socket_path
from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import SERVER_CONDITIONS

_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_FALSE = ("0", "f", "F", "false", "False", "FALSE", "")


def text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"needs a single value, not a {'list' if isinstance(value, list) else 'mapping'}")
    stripped = str(value).strip()
    if "\0" in stripped:
        raise ValueError(f"{quote(stripped)} holds a NUL")
    return stripped


def utf8_text(value: object) -> str:
    """Parses text that will be stored in API objects, which must be valid UTF-8, unlike a path."""
    word = text(value)
    if re.search("[\ud800-\udfff]", word):
        raise ValueError(f"{quote(word)} is not UTF-8")
    return word


def boolean(value: object) -> bool:
    """Parses a boolean in any of Go's spellings. As in NVIDIA's plugin, an empty variable is false."""
    word = text(value)
    if word not in _TRUE + _FALSE:
        raise ValueError(f"{quote(word)} is not true or false (also 1, 0, t, f, True, False, TRUE and FALSE)")
    return word in _TRUE


def words(value: object) -> tuple[str, ...]:
    """Parses a list or comma-separated text, and drops duplicates."""
    items = value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(word.strip() for item in items for word in text(item).split(",") if word.strip()))


def one_of(*allowed: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = text(value)
        if word not in allowed:
            raise ValueError(f"{quote(word)} is not one of {', '.join(allowed)}")
        return word

    return parse


def some_of(*allowed: str) -> Callable[[object], tuple[str, ...]]:
    return lambda value: tuple(map(one_of(*allowed), words(value)))


def absolute_path(value: object) -> str:
    """Parses a path for the kubelet or the container runtime, which cannot resolve a relative one."""
    path = text(value)
    if not path.startswith("/"):
        raise ValueError(f"{quote(path)} is not an absolute path")
    return str(PurePosixPath("/", path.lstrip("/")))


def path(value: object) -> Path:
    return Path(text(value)).absolute()


def kernel_log(value: object) -> Path | bool:
    """True stands for syslog(2)."""
    word = text(value)
    if word.lower() in ("on", "off", "yes", "no"):
        raise ValueError(f"{quote(word)} is not true, false or a path; for a file of that name, write ./{word}")
    if word in _TRUE:
        return True
    return False if word in _FALSE else path(word)


def socket_address(value: object) -> Path:
    return socket_path(text(value))


def optional_socket(value: object) -> Path | None:
    address = text(value)
    return socket_path(address if ":" in address else f"unix:{address}") if address else None


def datastore(value: object) -> Path | None:
    endpoint = text(value)
    if endpoint == "memory":
        return None
    if not endpoint.startswith("sqlite://") or endpoint.endswith("/"):
        raise ValueError(f"{quote(endpoint)} is neither memory nor sqlite:///path/to/state.db")
    # NVIDIA's server accepts SQLite options after a '?'. We ignore them, because ours are fixed.
    return Path(endpoint.removeprefix("sqlite://").partition("?")[0]).absolute()


def host_and_port(value: object) -> tuple[str, int] | None:
    return addresses.host_and_port(text(value))


def group(value: object) -> int:
    name = text(value)
    try:
        return int(name) if re.fullmatch(r"[0-9]{1,9}", name) else grp.getgrnam(name).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {quote(name)}; give an existing group's name, or a number") from None


def annotation_prefix(value: object) -> str:
    prefix = text(value)
    try:
        check_qualified_name(f"{prefix}nvidia-device-plugin_{'0' * 36}", "")
    except Invalid:
        raise ValueError(f"{quote(prefix)} makes no valid annotation key; write one like cdi.k8s.io/") from None
    return prefix


def imex_channels(value: object) -> tuple[str, ...]:
    channels = words(value)
    if channels not in ((), ("0",)):
        raise ValueError(f"{quote(','.join(channels))} is not allowed: the only IMEX channel on offer is 0")
    return channels


def gates(value: object) -> tuple[str, ...]:
    types = words(value)
    for type in types:
        try:
            check_qualified_name(type, "a condition's type")
        except Invalid as error:
            raise ValueError(str(error)) from None
        if type in SERVER_CONDITIONS:
            raise ValueError(f"{type} is the server's own condition; name one that your agent sets")
    return types


def count(value: object) -> int:
    digits = text(value)
    if not re.fullmatch(r"[0-9]{1,4}", digits):
        raise ValueError(f"{quote(digits)} is not a number from 0 to 9999")
    return int(digits)


def gpu_names(value: object) -> tuple[str, ...]:
    """Parses GPU indexes, UUIDs and PCI addresses into the canonical spelling that devices are matched by."""
    return tuple(dict.fromkeys(map(device_name, words(value))))


def device_name(value: object, *, may_be_mig: bool = False) -> str:
    name = text(value).lower()
    if address := re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", name):
        return f"{int(address[1] or '0', 16):04x}:{address[2]}"
    if re.fullmatch(r"[0-9]{1,4}(:[0-9]{1,2})?" if may_be_mig else r"[0-9]{1,4}", name):
        return ":".join(str(int(number)) for number in name.split(":"))
    if re.fullmatch(r"(gpu|mig)-[0-9a-z-]+" if may_be_mig else r"gpu-[0-9a-z-]+", name):
        return name
    raise ValueError(f"{quote(text(value))} is not a GPU's index, UUID or PCI address, such as 0 or 0000:3b:00.0")
