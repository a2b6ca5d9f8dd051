"""Parses the config file's `sharing` and `resources` sections into sharing and naming rules."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec

from deviceapi.internal.runtime.text import quote
from deviceapi_server.config import values
from deviceapi_server.config.file import ConfigFile
from deviceapi_server.config.settings import AUXILIARY_NAMES
from deviceapi_server.config.sharing import Naming, NamingRule, Sharing, SharingRule

T = TypeVar("T")


class _Replicated(msgspec.Struct):
    """One entry of `sharing.*.resources`."""

    name: str | int
    replicas: Annotated[int, msgspec.Meta(ge=2)]
    rename: Any = ""
    devices: Any = "all"


class _Method(msgspec.Struct, rename="camel"):
    """One sharing method's section: `sharing.timeSlicing` or `sharing.mps`."""

    resources: Annotated[list[_Replicated], msgspec.Meta(min_length=1)]
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool | None = None


class _Pattern(msgspec.Struct, forbid_unknown_fields=True):
    """One entry of `resources.gpus` or `resources.mig`."""

    pattern: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    name: str | int  # YAML reads a name such as 4090 as a number.


class _Patterns(msgspec.Struct, forbid_unknown_fields=True):
    """The `resources` section."""

    gpus: list[_Pattern] | None = None
    mig: list[_Pattern] | None = None


def read_resources(file: ConfigFile, *, per_gpu: bool) -> tuple[Naming, Sharing]:
    if not per_gpu:
        remedy = "as it is by NVIDIA's plugin; --per-gpu-resources honours it"
        file.warnings += (f"{file.path}: {place} is ignored, {remedy}" for place in file.per_gpu_keys)
    methods = {name: method for name, method in file.sharing_section.items() if method}
    if len(methods) > 1:
        file.warnings.append(f"{file.path}: sharing.timeSlicing is ignored, because sharing.mps is set too")
    sharing = Sharing()
    for name in sorted(methods, reverse=True):
        method = _convert(file, methods[name], _Method, f"sharing.{name}")
        rules = (_rules_for_some if per_gpu else _rules_for_all)(file, f"sharing.{name}", method)
        limit = method.fail_requests_greater_than_one
        is_mps = name == "mps"
        sharing = Sharing(tuple(rules), mps=is_mps, one_per_request=is_mps if limit is None else limit)
    return _naming(file) if per_gpu else Naming(), sharing


def _rules_for_all(file: ConfigFile, place: str, method: _Method) -> Iterator[SharingRule]:
    """Yields the rules as NVIDIA's plugin reads them: each shares a whole resource."""
    replicas: dict[str, int] = {}
    for number, resource in enumerate(method.resources):
        where = f"{place}.resources[{number}].name"
        name = _resource_name(file, resource.name, where)
        if name in replicas:
            file.warnings.append(f"{file.path}: {where}: {name} is given twice; the larger count is used")
        replicas[name] = max(resource.replicas, replicas.get(name, 0))
    for name, count in replicas.items():
        yield SharingRule(name, count, f"{name}.shared" if method.rename_by_default else name)


def _rules_for_some(file: ConfigFile, place: str, method: _Method) -> Iterator[SharingRule]:
    """Yields the rules under --per-gpu-resources, where an entry may choose devices and rename them."""
    for number, resource in enumerate(method.resources):
        where = f"{place}.resources[{number}]"
        name = _resource_name(file, resource.name, f"{where}.name")
        offered_as = f"{name}.shared" if method.rename_by_default else name
        if resource.rename != "":
            offered_as = _new_name(file, resource.rename, f"{where}.rename")
        try:
            devices = _devices(resource.devices)
        except ValueError as error:
            raise file.error(f"{where}.devices: {error}") from None
        if isinstance(devices, int) and place == "sharing.mps":
            raise file.error(
                f"{where}.devices: MPS takes no count, since its daemon and the server could choose different GPUs; "
                f"it must share all of {name} alike, or the devices of a list such as [0, 1]"
            )
        yield SharingRule(name, resource.replicas, offered_as, devices)


def _devices(given: object) -> int | tuple[str, ...] | None:
    if isinstance(given, list) and given:
        return tuple(values.device_name(item, may_be_mig=True) for item in given)
    digits = str(given).strip()
    if re.fullmatch(r"[0-9]+", digits) and int(digits) > 0:
        return int(digits)
    if isinstance(given, str) and given.strip().lower() == "all":
        return None
    raise ValueError(f"{quote(str(given))} is not all, a count above 0, or a list such as [0, 1]")


def _naming(file: ConfigFile) -> Naming:
    patterns = _convert(file, _with_lower_case_keys(file.values.get("resources", {})), _Patterns, "resources")

    def rules(key: str, given: list[_Pattern] | None) -> tuple[NamingRule, ...]:
        return tuple(
            NamingRule(entry.pattern.strip(), _new_name(file, entry.name, f"resources.{key}[{number}].name"))
            for number, entry in enumerate(given or ())
        )

    return Naming(rules("gpus", patterns.gpus), rules("mig", patterns.mig))


def _with_lower_case_keys(value: object) -> object:
    if isinstance(value, dict):
        return {str(key).lower(): _with_lower_case_keys(item) for key, item in value.items()}
    return list(map(_with_lower_case_keys, value)) if isinstance(value, list) else value


def _convert(file: ConfigFile, section: object, type: type[T], place: str) -> T:
    try:
        return msgspec.convert(section, type, strict=False)
    except msgspec.ValidationError as error:
        problem, _, within = str(error).partition(" - at `$")
        raise file.error(f"{place}{within.rstrip('`')}: {problem}") from None


def _resource_name(file: ConfigFile, given: object, where: str) -> str:
    name = f"nvidia.com/{str(given).strip().removeprefix('nvidia.com/')}"
    if len(name) > 63 or not re.fullmatch(r"nvidia\.com/[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
        raise file.error(f"{where}: {quote(str(given))} is not a resource's name, such as nvidia.com/gpu")
    return name


def _new_name(file: ConfigFile, given: object, where: str) -> str:
    name = _resource_name(file, given, where)
    if name.partition("/")[2] in AUXILIARY_NAMES:
        raise file.error(f"{where}: {name} is the name of an auxiliary resource; choose another")
    if re.search(r"\.[0-9]$", name):  # Such a name would collide with our numbered plugin sockets.
        raise file.error(f"{where}: {name} ends in a dot and a digit; use a dash instead")
    return name
