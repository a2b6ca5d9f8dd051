"""Reads the `version: v1` config file of NVIDIA's device plugin, and warns about unknown keys."""

import difflib
import re
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from deviceapi.errors import Invalid
from deviceapi.internal.codec.documents import read_documents
from deviceapi.internal.codec.durations import seconds
from deviceapi.internal.runtime.text import quote
from deviceapi_server.config import values
from deviceapi_server.config.checks import (
    ACTIONS,
    DEFAULT_RULES,
    FAIL,
    REPEATED_FAULTS_CHECK,
    SUSPECTED_BY_JOBS_CHECK,
    CheckRule,
    CheckRules,
)
from deviceapi_server.config.settings import OPTIONS
from deviceapi_server.system.errors import SetupError

_METHODS = ("sharing.timeSlicing", "sharing.mps")
# These keys are for `device-labels`, which reads the same file.
_LABELS_KEYS = ("flags.gfd", "flags.useNodeFeatureAPI")
# NVIDIA's plugin accepts these keys and ignores them, so we apply them only with --per-gpu-resources.
_PER_GPU_KEYS = ("resources", *(f"{method}.resources[].{key}" for method in _METHODS for key in ("rename", "devices")))
_RULE_KEYS = {"action": "action", "for": "for_seconds", "clearAfter": "clear_after_seconds"}
_KEYS = (
    "version",
    *(option.key for option in OPTIONS.values() if option.key),
    *(
        f"{method}.{key}"
        for method in _METHODS
        for key in ("renameByDefault", "failRequestsGreaterThanOne", "resources[].name", "resources[].replicas")
    ),
    *(f"health.checks.{name}.{key}" for name in DEFAULT_RULES for key in _RULE_KEYS),
    *_LABELS_KEYS,
    *_PER_GPU_KEYS,
)
_SECTIONS = {key[: dot.start()] for key in _KEYS for dot in re.finditer(r"\.|\[]", key)}
# Go matches keys case-insensitively, so files written for NVIDIA's plugin may use any case.
_SPELLINGS = {key.lower(): key for key in (*_KEYS, *_SECTIONS)}


@dataclass
class ConfigFile:
    """A parsed config file, before its values are merged with flags and environment variables."""

    path: str
    values: dict[str, object] = field(default_factory=dict)
    """The values by dotted key, such as `flags.migStrategy`."""
    sharing_section: dict[str, Any] = field(default_factory=dict)
    per_gpu_keys: list[str] = field(default_factory=list)
    """The keys in this file that take effect only with --per-gpu-resources."""
    checks: CheckRules = field(default_factory=CheckRules)
    warnings: list[str] = field(default_factory=list)
    text: str = ""
    """The parsed content as YAML. It stays the same if the file changes later."""

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.path}: {problem}")


def read_config_file(path: str) -> ConfigFile:
    file = ConfigFile(path)
    try:
        documents = read_documents(path, file.warnings.append)
    except Invalid as error:
        raise SetupError(f"the config file: {error}") from None
    if len(documents) > 1:
        raise file.error(f"it holds {len(documents)} documents; keep one")
    if documents and isinstance(documents[0], dict) and documents[0].get("kind") == "ConfigMap":
        raise file.error("it is a whole ConfigMap; give the text of one of its data keys")
    document = documents[0] if documents else {}
    tree = _read_section(file, document, "", "")
    file.text = yaml.safe_dump(document, sort_keys=False)
    version = file.values.get("version") or "v1"
    if version != "v1":
        raise file.error(f"version: {quote(str(version))} is unknown; the only one is v1")

    file.sharing_section = tree.get("sharing", {})
    checks = tree.get("health", {}).get("checks", {})
    file.checks = CheckRules({name: _read_rule(file, name, section) for name, section in checks.items()})
    return file


def _read_section(file: ConfigFile, section: object, key: str, shown: str) -> dict[str, Any]:
    """Returns a mapping's known keys in their canonical spelling, and warns about the others.

    `key` is the section's canonical dotted key, and `shown` is the same as the user spelled it.
    """
    if not isinstance(section, dict):
        found = "a list" if isinstance(section, list) else quote(str(section))
        example = "; write one such as {action: off}" if key.startswith("health.checks.") else ""
        raise file.error(f"{shown or 'the top level'} must be a mapping of 'key: value' lines, not {found}{example}")
    known: dict[str, Any] = {}
    for name, value in section.items():
        place = f"{shown}.{name}".removeprefix(".")
        child = None if "." in str(name) else _SPELLINGS.get(f"{key}.{name}".removeprefix(".").lower())
        if child is None:
            file.warnings.append(
                f"{file.path}: the key {quote(place)} is unknown and ignored{_suggest(key, str(name))}"
            )
            continue
        if child in _PER_GPU_KEYS and value and value != "all":
            file.per_gpu_keys.append(place)
        if value is None:
            continue
        if f"{child}[]" in _SECTIONS and isinstance(value, list):
            value = [_read_section(file, item, f"{child}[]", f"{place}[{n}]") for n, item in enumerate(value)]
        elif child in _SECTIONS and f"{child}[]" not in _SECTIONS:
            value = _read_section(file, value, child, place)
        known[child.rpartition(".")[2]] = value
        file.values[child] = value
    return known


def _suggest(section: str, name: str) -> str:
    """Returns a "did you mean" hint for an unknown key, or an empty string."""
    places: dict[str, list[str]] = {}
    for key in sorted({*_KEYS, *_SECTIONS} - {*_PER_GPU_KEYS}):
        places.setdefault(key.rpartition(".")[2].lower(), []).append(key)
    for close in difflib.get_close_matches(name.rpartition(".")[2].lower()[:100], places, n=1, cutoff=0.8):
        beside = [key for key in places[close] if key.rpartition(".")[0] == section]
        return f"; did you mean {' or '.join(beside or places[close])}?"
    return ""


def _read_rule(file: ConfigFile, name: str, section: dict[str, object]) -> CheckRule:
    given: dict[str, Any] = {}
    for key, value in section.items():
        try:
            # YAML reads a bare off as false.
            word = "off" if value is False else values.text(value)
            given[_RULE_KEYS[key]] = values.one_of(*ACTIONS)(word.lower()) if key == "action" else seconds(word)
        except ValueError as error:
            raise file.error(f"health.checks.{name}.{key}: {error}") from None
    if name == SUSPECTED_BY_JOBS_CHECK and given.get("action") == FAIL:
        raise file.error(f"health.checks.{name}.action: it can only warn, or a tenant could take GPUs out")
    if name in (REPEATED_FAULTS_CHECK, SUSPECTED_BY_JOBS_CHECK) and given.get("for_seconds"):
        raise file.error(f"health.checks.{name}.for: it has no delay; clearAfter says how far back it counts")
    return replace(DEFAULT_RULES[name], **given)
