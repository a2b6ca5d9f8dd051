"""Path lookups inside a folder of the host, such as the driver root, which may be mounted elsewhere for us."""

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
    """A folder that is at `on_host` on the host, and at `mounted_at` for this process.

    Paths that the methods take and return are absolute within that folder, which is also how a container sees them.
    """

    mounted_at: Path
    on_host: str

    def host_path(self, path: str) -> str:
        return posixpath.normpath(self.on_host.rstrip("/") + path)

    def host_source(self, path: str) -> str | None:
        """Returns the host path to mount for a file, or None if the runtime would follow a symlink out of the root."""
        if self.on_host.rstrip("/"):
            folder, name = posixpath.split(path)
            in_real_folder = posixpath.join(self.resolve(folder), name)
            return next(
                (self.host_path(candidate) for candidate in (path, in_real_folder) if self._stays_inside(candidate)),
                None,
            )
        return self.host_path(path)

    def _stays_inside(self, path: str) -> bool:
        root = os.path.realpath(self.mounted_at).rstrip("/")
        return os.path.realpath(root + path) == root + self.resolve(path)

    def mounts(self, paths: Iterable[str], options: tuple[str, ...] = READ_ONLY) -> list[Mount]:
        sources = ((path, self.host_source(path)) for path in paths)
        return [Mount(path, source, options) for path, source in sources if source]

    def seen(self, path: str) -> Path:
        """Returns the path at which this process can open the file."""
        return Path(self._seen(path))

    def _seen(self, path: str) -> str:
        return str(self.mounted_at).rstrip("/") + self.resolve(path)

    def resolve(self, path: str) -> str:
        return resolve_in(self.mounted_at, path)

    def find(self, pattern: str) -> list[str]:
        """Returns the matching paths, without dangling symlinks. Only the last component may have wildcards."""
        folder, name = posixpath.split(pattern)
        names = fnmatch.filter(names_in(self._seen(folder)), name) if "*" in name else [name]
        paths = (posixpath.join(folder, name) for name in names)
        return [path for path in paths if os.path.exists(self._seen(path))]

    def find_in(self, folders: Iterable[str], pattern: str) -> list[str]:
        return [path for folder in folders for path in self.find(posixpath.join(folder, pattern))]

    def first(self, folders: Iterable[str], pattern: str) -> str | None:
        for folder in folders:
            if found := self.find(posixpath.join(folder, pattern)):
                return found[0]
        return None
