"""The write path that every write takes, whether from a client, a user's binding or the server itself."""

import uuid
from collections.abc import Callable, KeysView
from datetime import datetime
from typing import Any

from deviceapi.clock import Clock
from deviceapi.errors import AlreadyExists, Conflict, Invalid, NotFound
from deviceapi.internal.runtime.text import quote
from deviceapi.internal.vocabulary import SERVER_WRITER
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey
from deviceapi.runtime import Kind
from deviceapi_server.api import conditions
from deviceapi_server.api.validation import check_contents, check_size
from deviceapi_server.api.writers import current_writer
from deviceapi_server.store.history import Event
from deviceapi_server.store.store import Store

Edit = Callable[[Any], None]
"""An edit changes a wire message in place, or raises to refuse the write. It runs in the write, and must not block."""


def _admit_anything(*_: Any) -> None:
    pass


class Objects:
    """This reads and writes one kind's objects. A write returns the encoded object, once it is on disk.

    Every write takes the same steps, atomically: preconditions, the edit, validation, the caller's `admit`, and then
    the generation and the transition times. No edit can change an object's identity.

    The server must be able to store the node's state whatever clients have written. So its own writes are `trusted`,
    and skip validation and the limits.

    A write that only `observes` what has happened is shown to readers even if it raises because the disk fails.
    """

    def __init__(
        self, kind: Kind, store: Store, clock: Clock, *, trusted: bool = False, observes: bool = False
    ) -> None:
        self.kind = kind
        self._store = store
        self._table = store.tables[kind]
        self._clock = clock
        self._trusted = trusted
        self._observes = observes

    def find(self, key: ObjectKey) -> Any | None:
        return self._table.get(key)

    def get(self, key: ObjectKey, version: str = "") -> Any:
        return self.check_version(key, self.find(key), version)

    def get_encoded(self, key: ObjectKey) -> bytes:
        if key not in self._table.objects:
            raise self._not_found(key)
        return self._table.objects[key]

    def size_of(self, key: ObjectKey) -> int:
        return len(self._table.objects.get(key, b""))

    def keys(self) -> KeysView[ObjectKey]:
        return self._table.objects.keys()

    def list(self) -> list[Any]:
        """Returns every object, ordered by namespace and name."""
        return [self.find(key) for key in self._table.sorted_keys]

    def subscribe(self, listener: Callable[[Event], None]) -> None:
        self._table.subscribe(listener)

    def unsubscribe(self, listener: Callable[[Event], None]) -> None:
        self._table.unsubscribe(listener)

    async def create(self, key: ObjectKey, obj: Any, admit: Edit = _admit_anything) -> bytes:
        if not self.kind.namespaced and key.namespace != DEFAULT_NAMESPACE:
            raise Invalid(f"metadata.namespace: a {self.kind.name} is not namespaced; leave it empty or 'default'")
        now = self._clock.now()
        give_identity(obj, key, now)
        self._sign(None, obj, current_writer.get())
        self._validate(obj)

        def change(current: Any | None) -> Any:
            if current is not None:
                raise AlreadyExists(f"{self.kind.name} '{key}' already exists; update it, or choose another name")
            admit(obj)
            return self._finished(None, obj, now)

        return await self._write(key, change)

    async def modify(
        self,
        key: ObjectKey,
        edit: Edit,
        version: str = "",
        admit: Callable[[Any, Any], None] = _admit_anything,
        *,
        limited: bool = True,
    ) -> bytes:
        """Edits an existing object. `admit` gets the current and the proposed object, and may raise to refuse.

        Without `limited` the size limits are not checked, so the edit itself must keep the object's growth bounded.
        """
        writer = current_writer.get()

        def change(current: Any | None) -> Any:
            return self._edited(self.check_version(key, current, version), edit, admit, writer, limited=limited)

        return await self._write(key, change, limited=limited)

    async def modify_or_create(self, key: ObjectKey, edit: Edit) -> bytes:
        """Writes what the server knows of the node. That is always an observation."""

        def change(current: Any | None) -> Any:
            if current is not None:
                return self._edited(current, edit, _admit_anything, SERVER_WRITER)
            new = self.kind.message()
            edit(new)
            now = self._clock.now()
            give_identity(new, key, now)
            self._sign(None, new, SERVER_WRITER)
            self._validate(new)
            return self._finished(None, new, now)

        # The writer is always the server, even when a client's call is what triggers this write.
        return await self._store.write(
            self.kind, key, change, limited=not self._trusted, writer=SERVER_WRITER, is_observation=True
        )

    async def delete(self, key: ObjectKey, version: str = "", uid: str = "", admit: Edit = _admit_anything) -> bytes:
        """Returns the object's last state or, while finalizers hold it, its state as marked for deletion."""

        def change(current: Any | None) -> Any | None:
            current = self.check_version(key, current, version)
            if uid and uid != current.metadata.uid:
                raise Conflict(f"{self.kind.name} '{key}' has the uid {current.metadata.uid}, not {quote(uid)}")
            admit(current)
            metadata = current.metadata
            if not metadata.finalizers:
                return None
            if not metadata.HasField("deletion_timestamp"):
                metadata.deletion_timestamp.FromDatetime(self._clock.now())
                metadata.generation += 1
            return current

        return await self._write(key, change, limited=False)

    def check_version(self, key: ObjectKey, current: Any | None, version: str) -> Any:
        """Returns `current` if it exists, and is at `version` if one is given. Otherwise raises."""
        if current is None:
            raise self._not_found(key)
        if version and version != current.metadata.resource_version:
            raise Conflict(
                f"{self.kind.name} '{key}' is at version {current.metadata.resource_version}, not {quote(version)}; "
                "read it again and retry"
            )
        return current

    async def _write(
        self, key: ObjectKey, change: Callable[[Any | None], Any | None], *, limited: bool = True
    ) -> bytes:
        writer = current_writer.get()
        return await self._store.write(
            self.kind, key, change, limited=limited and not self._trusted, writer=writer, is_observation=self._observes
        )

    def _edited(
        self, current: Any, edit: Edit, admit: Callable[[Any, Any], None], writer: str, *, limited: bool = True
    ) -> Any:
        proposed = self.kind.message()
        proposed.CopyFrom(current)
        edit(proposed)
        _keep_identity(current.metadata, proposed.metadata)
        if not self._trusted:  # The server may call off a deletion, because a GPU that was removed may come back.
            _keep_deletion(current.metadata, proposed.metadata)
        self._sign(current, proposed, writer)
        self._validate(proposed, current, limited=limited)
        admit(current, proposed)
        return self._finished(current, proposed, self._clock.now())

    def _sign(self, current: Any | None, proposed: Any, writer: str) -> None:
        if self.kind.has_conditions:
            earlier = () if current is None else current.status.conditions
            conditions.sign(earlier, proposed.status.conditions, SERVER_WRITER if self._trusted else writer)

    def _validate(self, obj: Any, current: Any | None = None, *, limited: bool = True) -> None:
        if self._trusted:
            return
        if limited:
            check_size(self.kind, obj, current)
        check_contents(self.kind, obj)

    def _finished(self, current: Any | None, proposed: Any, now: datetime) -> Any:
        kind = self.kind
        # Some clients send an empty spec and some none. Storing one form keeps them from undoing each other.
        for part in ("spec", "status"):
            if kind.has_field(part):
                getattr(proposed, part).SetInParent()
        if current is not None and kind.has_field("spec") and proposed.spec != current.spec:
            proposed.metadata.generation += 1
        if kind.has_conditions:
            earlier = () if current is None else current.status.conditions
            conditions.stamp(earlier, proposed.status.conditions, now)
        return proposed

    def _not_found(self, key: ObjectKey) -> NotFound:
        return NotFound(f"{self.kind.name} '{key}' not found")


def give_identity(obj: Any, key: ObjectKey, now: datetime) -> None:
    """Sets the metadata that the server assigns to a new object."""
    metadata = obj.metadata
    metadata.name, metadata.namespace = key
    metadata.uid = str(uuid.uuid4())
    metadata.generation = 1
    metadata.creation_timestamp.FromDatetime(now)
    metadata.ClearField("deletion_timestamp")


def _keep_identity(current: Any, proposed: Any) -> None:
    proposed.name = current.name
    proposed.namespace = current.namespace
    proposed.uid = current.uid
    proposed.generation = current.generation
    proposed.creation_timestamp.CopyFrom(current.creation_timestamp)


def _keep_deletion(current: Any, proposed: Any) -> None:
    if not current.HasField("deletion_timestamp"):
        proposed.ClearField("deletion_timestamp")
        return
    proposed.deletion_timestamp.CopyFrom(current.deletion_timestamp)
    if added := set(proposed.finalizers).difference(current.finalizers):
        raise Invalid(f"metadata.finalizers: {quote(min(added))} cannot be added, since the object is being deleted")
