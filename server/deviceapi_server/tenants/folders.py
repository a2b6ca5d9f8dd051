"""The tenants' folders. Each has a note of its `Access`, which outlasts a lost database and a destroyed MIG device."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from deviceapi.internal.runtime.addresses import POD_SOCKET_NAME
from deviceapi_server.system.folders import replace_file
from deviceapi_server.tenants.access import ID_LENGTH, Access

_NOTE = "access.json"
_ID = re.compile(f"[0-9a-f]{{{ID_LENGTH}}}")


class TenantFolders:
    """Makes and removes the folders. It touches no file but its own."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self.noted: dict[str, Access] = {}
        for folder in self._existing():
            with contextlib.suppress(OSError, msgspec.DecodeError):
                self.noted[folder.name] = msgspec.json.decode((folder / _NOTE).read_bytes(), type=Access)

    def path_of(self, access: Access) -> Path:
        return self._parent / access.id

    def make(self, access: Access) -> None:
        """Raises OSError."""
        note = self.path_of(access) / _NOTE
        if self.noted.get(access.id) == access and note.exists():
            return
        for folder, mode in ((self._parent, 0o700), (note.parent, 0o755)):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(mode)  # After a reboot the container runtime may have made it first.
        replace_file(note, msgspec.json.encode(access), 0o600)
        self.noted[access.id] = access

    def remove_all_except(self, ids: Collection[str]) -> None:
        """A container that has a removed folder can never be served again, so keep those of doubtful pods."""
        self.noted = {id: access for id, access in self.noted.items() if id in ids}
        for folder in (folder for folder in self._existing() if folder.name not in ids):
            with contextlib.suppress(OSError):
                for name in (POD_SOCKET_NAME, f"{POD_SOCKET_NAME}.lock", _NOTE):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()

    def _existing(self) -> list[Path]:
        return [folder for folder in self._parent.glob("*") if _ID.fullmatch(folder.name)]
