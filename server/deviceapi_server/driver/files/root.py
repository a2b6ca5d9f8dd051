"""A part of the host's file system, as this process sees it."""

import fnmatch
import os
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from deviceapi.internal.driver_roots import resolve_in
from deviceapi_server.driver.files.edits import READ_ONLY, Mount
from deviceapi_server.system.folders import names_in


class Root(NamedTuple):
    """Paths given and returned are absolute within the root, which is also where a container will find them."""

    mounted_at: Path
    on_host: str

    def host_path(self, path: str) -> str:
        return posixpath.normpath(self.on_host.rstrip("/") + path)

    def host_source(self, path: str) -> str | None:
        """What to mount for a file. None if it is a link that the runtime would follow out of the root."""
        if self.on_host.rstrip("/"):
            folder, name = posixpath.split(path)
            in_real_folder = posixpath.join(self.resolve(folder), name)
            return next((self.host_path(each) for each in (path, in_real_folder) if self._stays_inside(each)), None)
        return self.host_path(path)

    def _stays_inside(self, path: str) -> bool:
        root = os.path.realpath(self.mounted_at).rstrip("/")
        return os.path.realpath(root + path) == root + self.resolve(path)

    def mounts(self, paths: Iterable[str], options: tuple[str, ...] = READ_ONLY) -> list[Mount]:
        return [Mount(path, source, options) for path in paths if (source := self.host_source(path))]

    def seen(self, path: str) -> Path:
        return Path(self._seen(path))

    def _seen(self, path: str) -> str:
        return str(self.mounted_at).rstrip("/") + self.resolve(path)

    def resolve(self, path: str) -> str:
        return resolve_in(self.mounted_at, path)

    def find(self, pattern: str) -> list[str]:
        """The paths that match, and lead to something. Only the last part may hold wildcards."""
        folder, name = posixpath.split(pattern)
        names = fnmatch.filter(names_in(self._seen(folder)), name) if "*" in name else [name]
        paths = (posixpath.join(folder, name) for name in names)
        return [path for path in paths if os.path.exists(self._seen(path))]

    def find_in(self, folders: Iterable[str], pattern: str) -> list[str]:
        return [path for folder in folders for path in self.find(posixpath.join(folder, pattern))]

    def first(self, folders: Iterable[str], pattern: str) -> str | None:
        return next((found[0] for folder in folders if (found := self.find(posixpath.join(folder, pattern)))), None)
