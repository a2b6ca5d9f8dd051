"""Serves the kinds of the descriptor files in the folder that `--kind-descriptors` names."""

import asyncio
import logging
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from deviceapi.errors import Invalid
from deviceapi.internal.codec.descriptors import is_repeated, map_value
from deviceapi.internal.codec.documents import read_documents
from deviceapi.internal.codec.kind_sets import load_kinds
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.text import printable
from deviceapi.keys import DEFAULT_NAMESPACE
from deviceapi.runtime import Kind
from deviceapi.wire.device_v1alpha1 import KindSet
from deviceapi_server.api.binding import Binding
from deviceapi_server.api.catalog import Catalog
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.api.validation import check_readable
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

# The folder is polled, because the kubelet sends no signal when it updates a mounted ConfigMap.
POLL_SECONDS = 10.0
MAX_KINDS = 64
MAX_FILE_BYTES = 1024 * 1024


class _File(NamedTuple):
    """What was parsed from one descriptor file. `stamp` changes whenever the file does."""

    stamp: object
    kinds: list[Kind]
    problem: str = ""


class DescriptorFolder(Part):
    """Polls the folder, and adds, replaces and withdraws kinds as its files change.

    An invalid file only fails the `kinds` check. The kinds from its last valid version are still served.
    """

    def __init__(self, folder: Path, catalog: Catalog, store: Store) -> None:
        self._folder = folder
        self._catalog = catalog
        self._store = store
        self.trigger = Trigger()
        self._files: dict[str, _File] = {}
        self._served: dict[str, list[Kind]] = {}
        self._errors = LogOnce(log, "--kind-descriptors: %s", logging.ERROR)

    def problems(self) -> dict[str, str]:
        return {"kinds": self._errors.text[:2048]}

    async def run(self) -> None:
        while True:
            try:
                files = await asyncio.to_thread(self._read_all)
            except OSError as error:
                self._report([f"cannot read {self._folder}: {error.strerror}"])
            else:
                if files != self._files:
                    self._files = files
                    await self._serve_all()
                self._report([file.problem for file in self._files.values() if file.problem])
            await self.trigger.wait(POLL_SECONDS)

    def _read_all(self) -> dict[str, _File]:
        files = {}
        for path in sorted(self._folder.iterdir()):
            if path.suffix == ".json" and not path.name.startswith(".") and path.is_file():
                status = path.stat()
                known = self._files.get(path.name)
                stamp = status.st_ino, status.st_size, status.st_ctime_ns
                try:
                    files[path.name] = known if known and known.stamp == stamp else _File(stamp, _kinds_in(path))
                except Exception as error:  # No error that a bad file causes in a library may end the server.
                    files[path.name] = _File(stamp, [], f"{path.name} is not served: {error}")
        return files

    async def _serve_all(self) -> None:
        """Brings the served kinds in line with the files.

        It repeats until nothing changes, because replacing one file can resolve another's conflict, as when a kind
        moves between two files.
        """
        for name in self._served.keys() - self._files.keys():
            self._replace(name, [])
        while any([await self._try_to_serve(name) for name in self._files]):
            pass

    async def _try_to_serve(self, name: str) -> bool:
        """Serves one file's kinds if they are new and pass the checks. Returns whether anything changed."""
        file = self._files[name]
        if not file.kinds or file.kinds is self._served.get(name):
            return False
        async with self._store.standing_still([kind.resource for kind in file.kinds]):
            try:
                self._check_limit_and_conflicts(name, file.kinds)
                for kind in file.kinds:
                    await self._check_stored(kind)
            except Invalid as error:
                self._files[name] = file._replace(problem=f"{name} is not served: {error}")
                return False
            self._files[name] = file._replace(problem="")
            self._replace(name, file.kinds)
            return True

    def _check_limit_and_conflicts(self, name: str, kinds: list[Kind]) -> None:
        others = [kind for kind in self._catalog.kinds.values() if kind not in self._served.get(name, ())]
        if len(kinds) + sum(len(served) for other, served in self._served.items() if other != name) > MAX_KINDS:
            raise Invalid(f"the limit of {MAX_KINDS} kinds from files is reached")
        for kind in kinds:
            if any(kind.resource == other.resource or kind.service == other.service for other in others):
                raise Invalid(f"{kind.resource}, or its service, is served already")
            others.append(kind)

    async def _check_stored(self, kind: Kind) -> None:
        """Raises Invalid if an object that is already stored cannot be read under the new definition of its kind."""
        async for key, data in Pacer().paced(self._store.objects_of(kind.resource).items()):
            if not kind.namespaced and key.namespace != DEFAULT_NAMESPACE:
                raise Invalid(f"the stored {kind.name} '{key}' is in a namespace, and this one has none")
            try:
                obj = kind.message.FromString(data)
                check_readable(obj)
                if obj.metadata.name != key.name or _has_changed_type(obj):
                    raise DecodeError
            except (DecodeError, Invalid):
                raise Invalid(
                    f"the stored {kind.name} '{key}' does not fit it; give a changed field a new number"
                ) from None

    def _replace(self, name: str, kinds: list[Kind]) -> None:
        for kind in self._served.pop(name, ()):
            self._catalog.withdraw(kind)
        for kind in kinds:
            self._store.take_kind(kind)
            self._catalog.serve(_plain_binding(kind))
        if kinds:
            self._served[name] = kinds
            log.info("Serving %s, from %s", ", ".join(kind.resource for kind in kinds), printable(name))
        else:
            log.info("%s is gone, so its kinds are no longer served. Their objects stay stored", printable(name))

    def _report(self, problems: list[str]) -> None:
        self._errors.update(map(printable, problems))


def _kinds_in(path: Path) -> list[Kind]:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise Invalid(f"it has {size} bytes; the limit is {MAX_FILE_BYTES}")
    try:
        (document,) = read_documents(str(path))
        described = json_format.ParseDict(document, KindSet())
    except (json_format.ParseError, ValueError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise Invalid(f"it is not a descriptor file that device-codegen wrote ({cause})") from None
    kinds = load_kinds(described)
    if not kinds:
        raise Invalid("it describes no kind")
    return kinds


def _has_changed_type(message: Any) -> bool:
    """Returns whether a stored field has a different type under the new schema.

    Protobuf parses such a value as an unknown field, so this looks for unknown fields with known numbers.
    """
    unknown: Any = UnknownFieldSet(message)
    if any(entry.field_number in message.DESCRIPTOR.fields_by_number for entry in unknown):
        return True
    for field, value in message.ListFields():
        if map_value(field):
            values = value.values()
        elif is_repeated(field):
            values = value
        else:
            values = [value]
        if (map_value(field) or field).message_type and any(map(_has_changed_type, values)):
            return True
    return False


def _plain_binding(kind: Kind) -> Binding[Any]:
    binding: Binding[Any] = type(f"{kind.name}Binding", (Binding,), {"kind": kind})()
    return binding
