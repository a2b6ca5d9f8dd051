"""Writes the mirrors of one kind, which are the cluster's copies of the node's objects."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple

from deviceapi.errors import AlreadyExists, ApiError, Invalid, NotFound, Unavailable
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet import mirror_status
from deviceapi.internal.fleet.mirrors import path_of
from deviceapi.objects import Object
from deviceapi_agent._reporting import documents
from deviceapi_agent._reporting.write_loop_guard import WriteLoopGuard
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import SERVER_DOWN
from deviceapi_agent._sources.reflector import ReflectorSource

NOT_FOUND = "NotFound", "the node's server has not found it"

Step = Callable[[], Awaitable[object]]


class Content(NamedTuple):
    """What one mirror should hold."""

    metadata: Document
    spec: Document | None
    status: Document


class MirrorWriter:
    """Creates, updates and deletes this node's mirrors of one kind. It writes only what differs from its cache."""

    def __init__(self, cls: type[Object], reflector: ReflectorSource, caches: ClusterCaches) -> None:
        self._cls = cls
        self._kind = cls._kind
        self._reflector = reflector
        self._cluster = caches.cluster
        self._lease_namespace = caches.namespace
        self._write_guard = WriteLoopGuard(caches.cluster.clock)
        self.writes = 0
        """How many writes it has sent."""

    async def sync(self, name: str, content: Content, *, updates_spec: bool = True, is_due: bool = False) -> Document:
        """Makes the mirror hold the content, and returns it. `is_due` also writes a change of volatile fields."""
        found = self._reflector.objects.get(name) or await self.create(name, content.metadata, content.spec)
        spec = content.spec if updates_spec else None
        patch = {
            "metadata": documents.metadata_patch(found["metadata"], content.metadata),
            "spec": spec and documents.merge_patch(found["spec"], spec),
        }
        if patch := {part: changes for part, changes in patch.items() if changes}:
            with self._write_guard.writing(f"the {' and '.join(patch)} of {name}", (content.metadata, spec)):
                found = await self._patch(found, patch)
                self._check_kept(spec, spec and found["spec"])
        if is_due or self._stable(content.status) != self._stable(found.get("status", {})):
            found = await self._write_status(found, content.status)
        return found

    async def create(self, name: str, metadata: Document, spec: Document | None) -> Document:
        kind = self._kind
        new = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata | {"name": name}}
        self.writes += 1
        try:
            found = await self._cluster.request("POST", path_of(kind), new | {"spec": spec} if spec else new)
        except AlreadyExists:
            found = await self._cluster.get(path_of(kind, name))
        return self._reflector.take(found)

    async def remove(self, name: str) -> None:
        """Deletes a mirror. One that someone's finalizer holds is marked Unknown."""
        found = self._reflector.objects.get(name)
        if found is None:
            return
        if not found["metadata"].get("deletionTimestamp"):
            self.writes += 1
            with contextlib.suppress(NotFound):
                await self._cluster.request("DELETE", path_of(self._kind, name))
        if found["metadata"].get("finalizers"):
            await self.mark_unknown(name, NOT_FOUND)
        else:
            self._reflector.drop(found)
            self._write_guard.forget(f"the status of {name}")  # A new object of this name may have the same status.

    async def mark_unknown(self, name: str, reason_and_message: tuple[str, str]) -> None:
        if found := self._reflector.objects.get(name):
            written = found.get("status", {})
            now = self._cluster.clock.now()
            status = mirror_status.unknown_status(self._cls, written, reason_and_message, now, self._lease_namespace)
            if status != written:
                await self._write_status(found, status)

    async def remove_answered_requests(self, found: Document) -> None:
        answered = {outcome["id"] for outcome in found.get("status", {}).get("requests", ())}
        patch: list[Document] = []
        for index, request in reversed(list(enumerate(found.get("spec", {}).get("requests", ())))):
            if request["id"] in answered:
                patch.append({"op": "test", "path": f"/spec/requests/{index}/id", "value": request["id"]})
                patch.append({"op": "remove", "path": f"/spec/requests/{index}"})
        if patch:
            await self._patch(found, patch)

    def steps_with_no_server(self) -> Iterator[Step]:
        for name in list(self._reflector.objects):
            yield functools.partial(self.mark_unknown, name, SERVER_DOWN)

    async def _write_status(self, found: Document, status: Document) -> Document:
        """Replaces a mirror's status.

        It sends no resource version, so that a new request in the spec causes no conflict.
        """
        with self._write_guard.writing(f"the status of {found['metadata']['name']}", status):
            written = await self._patch(found, [{"op": "add", "path": "/status", "value": status}], "/status")
            self._check_kept(self._stable(status), self._stable(written.get("status", {})))
        return written

    async def _patch(self, found: Document, patch: Document | list[Document], subresource: str = "") -> Document:
        self.writes += 1
        try:
            written = await self._cluster.patch(path_of(self._kind, found["metadata"]["name"]) + subresource, patch)
        except NotFound:
            self._reflector.drop(found)
            raise
        return self._reflector.take(written)

    def _stable(self, status: Document) -> Document:
        return documents.without_volatile_fields(self._kind, status)

    def _check_kept(self, sent: Document | None, stored: Document | None) -> None:
        """The API server silently drops the fields that a definition lacks."""
        if stored != sent:
            raise Invalid(f"the cluster's definition of {self._kind.name} is older than this node's; apply the new one")


async def run_steps(steps: Iterable[Step]) -> None:
    """Runs every step and then raises the first error, so that one refused object does not hold up the rest."""
    errors = []
    for step in steps:
        try:
            await step()
        except Unavailable:
            raise
        except ApiError as error:
            errors.append(error)
    if errors:
        raise errors[0]
