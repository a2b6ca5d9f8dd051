"""Writes CDI spec files. They have the names that NVIDIA's plugin uses, so running pods survive a switch of plugin."""

import contextlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.edits import Edits
from deviceapi_server.driver.files.interface import IncompleteSpec
from deviceapi_server.system.folders import names_in, replace_file

log = logging.getLogger(__name__)

VENDOR = "k8s.device-plugin.nvidia.com"


class SpecNotWritten(IncompleteSpec):
    """A spec could not be written. The old one on disk may still be right for some devices."""

    def __init__(self, problem: str, covered: set[str]) -> None:
        super().__init__(problem)
        self.covered = covered
        """The devices whose entries in the old spec are the same as in the new one."""


def device_name(cdi_class: str, name: str) -> str:
    return f"{VENDOR}/{cdi_class}={name}"


def spec_path(settings: Settings, cdi_class: str) -> Path:
    return Path(settings.cdi_root, f"{VENDOR}-{cdi_class}.json")


def specs_on_disk(settings: Settings) -> object:
    """Returns a fingerprint that changes when one of our spec files is created, removed or modified."""
    stamps = {}
    for name in names_in(settings.cdi_root):
        if name.startswith(VENDOR):
            with contextlib.suppress(OSError):
                status = Path(settings.cdi_root, name).stat()
                stamps[name] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamps


def write_spec(
    settings: Settings,
    cdi_class: str,
    devices: Mapping[str, Edits],
    common: Edits,
    annotations: Mapping[str, Mapping[str, str]] | None = None,
) -> None:
    """Replaces the spec atomically, if it has changed. An empty spec is removed, because runtimes reject it."""
    path = spec_path(settings, cdi_class)
    text = spec_text(settings, f"{VENDOR}/{cdi_class}", devices, common, annotations or {})
    try:
        if not devices:
            path.unlink(missing_ok=True)
        elif not path.exists() or path.read_bytes() != text:
            replace_file(path, text, 0o644)  # Runtimes read only *.json and *.yaml, so they ignore the temporary file.
            log.info("Wrote the CDI spec %s, which was missing or out of date", path)
    except OSError as error:
        problem = f"cannot write {path}: {error.strerror}; make it writable, or set --cdi-root"
        raise SpecNotWritten(problem, _devices_up_to_date(path, json.loads(text))) from None


def spec_text(
    settings: Settings,
    kind: str,
    devices: Mapping[str, Edits],
    common: Edits,
    annotations: Mapping[str, Mapping[str, str]],
) -> bytes:
    hooks = settings.cdi_hook_path, settings.cdi_disabled_hooks
    spec = {
        # Use the lowest version that works, because an older runtime ignores a newer spec entirely.
        "cdiVersion": "0.6.0" if annotations else "0.5.0",
        "kind": kind,
        "devices": [
            {"name": name, "containerEdits": edits.to_json(*hooks)}
            | ({"annotations": annotations[name]} if name in annotations else {})
            for name, edits in devices.items()
        ],
        "containerEdits": common.to_json(*hooks),
    }
    return json.dumps(spec, indent=2).encode()


def _devices_up_to_date(path: Path, wanted: dict[str, Any]) -> set[str]:
    try:
        old = json.loads(path.read_bytes())
        same_common = old["containerEdits"] == wanted["containerEdits"]
        return {device["name"] for device in wanted["devices"] if same_common and device in old["devices"]}
    except (OSError, ValueError, LookupError, TypeError):
        return set()
