"""Stages a group of writes for one commit to the disk."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from deviceapi.errors import Forbidden, Invalid
from deviceapi.keys import ObjectKey
from deviceapi_server.store.disk import Row
from deviceapi_server.store.history import Event
from deviceapi_server.store.table import Table

MAX_OBJECT_BYTES = 256 * 1024
MAX_OBJECTS = 50_000
# Half of what a client takes in one response, so that a whole kind can always be listed.
MAX_KIND_BYTES = 32 * 1024 * 1024

Change = Callable[[Any | None], Any | None]
"""A function that takes a copy of an object, or None if there is none, and returns its new state. It raises to refuse.

The object is deleted if it returns None, or a state that has a deletion timestamp and no finalizer.
"""


class Transaction:
    """Writes that are not committed yet. Each sees those before it, and no reader sees any of them."""

    def __init__(self, revision: int) -> None:
        self.revision = revision
        self.events: list[tuple[Table, Event]] = []
        self._staged: dict[tuple[Table, ObjectKey], bytes | None] = {}
        self._added_objects: dict[Table, int] = defaultdict(int)
        self._added_bytes: dict[Table, int] = defaultdict(int)

    @property
    def rows(self) -> list[Row]:
        return [Row(table.kind.resource, key, data) for (table, key), data in self._staged.items()]

    def stage(self, table: Table, key: ObjectKey, change: Change, *, limited: bool) -> bytes:
        """Returns the object as it will be, or as it last was if it is deleted."""
        parse = table.kind.message.FromString
        previous = self._staged.get((table, key), table.objects.get(key))
        current = None if previous is None else parse(previous)
        version = "" if current is None else current.metadata.resource_version
        new = change(current)
        deleted = new is None or (new.metadata.HasField("deletion_timestamp") and not new.metadata.finalizers)
        if new is None:
            if previous is None:
                return b""
            new = parse(previous)
        else:
            new.metadata.resource_version = version
            if new.SerializeToString(deterministic=True) == previous:
                return previous or b""

        new.metadata.resource_version = str(self.revision + 1)
        data: bytes = new.SerializeToString(deterministic=True)
        added_objects = -1 if deleted else int(previous is None)
        added_bytes = (0 if deleted else len(data)) - len(previous or b"")
        if limited and added_bytes > 0:
            self._check_limits(table, len(data), added_objects, added_bytes)
        self.revision += 1
        self._added_objects[table] += added_objects
        self._added_bytes[table] += added_bytes
        self._staged[table, key] = None if deleted else data
        self.events.append((table, Event(self.revision, key, data, previous, deleted)))
        return data

    def _check_limits(self, table: Table, size: int, added_objects: int, added_bytes: int) -> None:
        name = table.kind.name
        if size > MAX_OBJECT_BYTES:
            raise Invalid(f"the {name} would have {size} bytes; the limit is {MAX_OBJECT_BYTES}")
        if added_objects and len(table.objects) + self._added_objects[table] >= MAX_OBJECTS:
            raise Forbidden(f"the limit of {MAX_OBJECTS} {name} objects is reached; delete some")
        if table.bytes + self._added_bytes[table] + added_bytes > MAX_KIND_BYTES:
            raise Forbidden(f"the limit of {MAX_KIND_BYTES} bytes for all {name} objects is reached; delete some")
