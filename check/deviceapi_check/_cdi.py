"""Checks that every file and device exists that a runtime would take from the server's CDI specs."""

import json
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from deviceapi.internal.driver_roots import path_in
from deviceapi_check._results import Difference, Result, counted, failed, not_checked, passed
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.host import HostFiles, driver_root


class Specs:
    """The spec files in a folder, read as a container runtime reads them."""

    def __init__(self, folder: Path) -> None:
        self._edits: dict[str, list[dict[str, Any]]] = {}
        for path in folder.glob("*.json"):
            spec = json.loads(path.read_bytes())
            for device in spec["devices"]:
                self._edits[f"{spec['kind']}={device['name']}"] = [spec["containerEdits"], device["containerEdits"]]

    def __contains__(self, name: str) -> bool:
        return name in self._edits

    def entries(self, names: Iterable[str], part: str) -> list[dict[str, Any]]:
        """The `mounts`, `deviceNodes` or `hooks` of a container that has these CDI devices."""
        return [entry for name in names for edits in self._edits.get(name, ()) for entry in edits.get(part, ())]


def check_specs(specs: Specs, names: Iterable[str], settings: Settings, servers_problem: str) -> Iterator[Result]:
    """`names` are the CDI devices that pods were given."""
    names = sorted(set(names))
    if not names:
        yield failed("cdi", servers_problem) if servers_problem else not_checked("cdi", "no pod was admitted")
        return
    files = {entry["hostPath"] for entry in specs.entries(names, "mounts")}
    nodes = {entry["hostPath"] for entry in specs.entries(names, "deviceNodes")}
    hooks = {entry["path"] for entry in specs.entries(names, "hooks")}
    missing = [Difference(name, "nothing", "a device in a spec") for name in names if name not in specs]
    missing += [Difference(path, "nothing", "a file") for path in sorted(files) if not _modes(path, settings)]
    missing += [
        Difference(path, "another kind of file" if _modes(path, settings) else "nothing", "a device node")
        for path in sorted(nodes)
        if not any(map(stat.S_ISCHR, _modes(path, settings)))
    ]
    host = HostFiles(settings).host_root
    if host:
        missing += [
            Difference(path, "no program", "the hook program of NVIDIA's container toolkit")
            for path in sorted(hooks)
            if not os.access(host.seen(path), os.X_OK)
        ]
    if missing or servers_problem:
        yield failed("cdi", servers_problem or "the specs name what this machine lacks", missing)
    else:
        yield passed("cdi", f"the specs' {counted(len(files), 'file')} and {counted(len(nodes), 'device node')} exist")
    if hooks and not host:
        yield not_checked("cdi", f"this container cannot see whether the host has {', '.join(sorted(hooks))}")


def _modes(host_path: str, settings: Settings) -> list[int]:
    """The modes of the files that this process sees for a path of the host. Empty if there is none."""
    root = driver_root(settings)
    if settings.host_root:
        places = [path_in(Path(settings.host_root), host_path)]
    elif root.mounted_at != Path(root.on_host) and Path(host_path).is_relative_to(root.on_host):
        places = [root.seen("/" + os.path.relpath(host_path, root.on_host))]
    else:
        places = [Path(host_path)]
    # A mount that has the libraries alone leaves the device nodes to our own /dev.
    if host_path.startswith("/dev/"):
        places.append(Path(host_path))
    return [place.stat().st_mode for place in places if os.path.exists(place)]  # noqa: PTH110 (Path.exists can raise)
