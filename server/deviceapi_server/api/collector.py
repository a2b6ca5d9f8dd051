"""Deletes the objects whose owners are all gone."""

import logging
from collections import defaultdict
from typing import Any

from deviceapi.clock import Clock
from deviceapi.errors import Conflict, NotFound, Unavailable
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey
from deviceapi_server.api.binding import Binding
from deviceapi_server.api.objects import Objects
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.store.history import Event
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Trigger

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0

_ObjectId = tuple[str, ObjectKey]
"""This identifies an object among all kinds, by its `Kind.resource` and its key."""


class GarbageCollector(Part):
    """Like Kubernetes' garbage collector, this follows owner references and deletes orphans.

    It works only from the stored objects, so after a crash the next start finishes the work.
    """

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self.trigger = Trigger()
        self._served: dict[str, tuple[Binding[Any], Objects]] = {}
        self._followed: set[str] = set()
        self._owner_uids: dict[_ObjectId, set[str]] = {}
        self._dependents: defaultdict[str, set[_ObjectId]] = defaultdict(set)
        self._to_check: dict[_ObjectId, None] = {}
        self._must_scan = False
        self.refusals: dict[_ObjectId, str] = {}
        """Why each orphan could not be deleted. It is tried again when it changes."""

    def serve(self, binding: Binding[Any]) -> None:
        resource = binding.kind.resource
        objects = Objects(binding.kind, self._store, self._clock)
        self._served[resource] = binding, objects
        if resource not in self._followed:
            self._followed.add(resource)
            objects.subscribe(lambda event: self._follow(resource, event))
        self._must_scan = True
        self.trigger.fire()

    def withdraw(self, resource: str) -> None:
        del self._served[resource]
        self.refusals = {object_id: why for object_id, why in self.refusals.items() if object_id[0] != resource}

    async def run(self) -> None:
        while True:
            await self.trigger.wait(_RETRY_SECONDS if self._to_check else None)
            if self._must_scan:
                self._must_scan = False
                await self._scan_all()
            to_check = self._to_check
            self._to_check = {}
            async for object_id in Pacer().paced(to_check):
                await self._collect_if_orphaned(object_id)

    async def _scan_all(self) -> None:
        for resource, (binding, objects) in list(self._served.items()):
            if binding.kind.rpcs.keys() & {"create", "update", "patch"}:
                async for key in Pacer().paced(list(objects.keys())):
                    self._note_owners((resource, key), objects.find(key))

    def _follow(self, resource: str, event: Event) -> None:
        self.refusals.pop((resource, event.key), None)
        if resource in self._served:
            obj = self._served[resource][0].kind.message.FromString(event.data)
            self._note_owners((resource, event.key), None if event.deleted else obj)
            for dependent in self._dependents.get(obj.metadata.uid, ()) if event.deleted else ():
                self._enqueue(dependent)

    def _note_owners(self, object_id: _ObjectId, obj: Any | None) -> None:
        for uid in self._owner_uids.pop(object_id, ()):
            self._dependents[uid].remove(object_id)
            if not self._dependents[uid]:
                del self._dependents[uid]
        if obj is not None and obj.metadata.owner_references:
            self._owner_uids[object_id] = {owner.uid for owner in obj.metadata.owner_references}
            for uid in self._owner_uids[object_id]:
                self._dependents[uid].add(object_id)
            self._enqueue(object_id)

    def _enqueue(self, object_id: _ObjectId) -> None:
        self._to_check[object_id] = None
        self.trigger.fire()

    async def _collect_if_orphaned(self, object_id: _ObjectId) -> None:
        resource, key = object_id
        if resource not in self._served:
            return
        binding, objects = self._served[resource]
        obj = objects.find(key)
        if obj is None or obj.metadata.HasField("deletion_timestamp"):
            return
        owners = obj.metadata.owner_references
        name = f"{binding.kind.name} '{key}'"
        if not owners or not all(self._is_gone(owner, key.namespace, binding.kind.namespaced) for owner in owners):
            return
        try:
            await objects.delete(key, obj.metadata.resource_version, admit=binding.admit_delete)
        except Unavailable:
            self._to_check[object_id] = None
        except (Conflict, NotFound):
            pass  # The object changed meanwhile, and that change has queued it again if need be.
        except Exception as error:  # A user's binding may raise anything.
            self.refusals[object_id] = f"{name} stays, although its owners are gone: {error}"
            log.warning("%s", self.refusals[object_id])
        else:
            log.info("Deleted %s, because its owner %s '%s' is gone", name, owners[0].kind, owners[0].name)

    def _is_gone(self, owner: Any, namespace: str, is_dependent_namespaced: bool) -> bool:
        """An owner that cannot be looked up is not gone: its kind is not served, or its namespace is unknown."""
        wanted = owner.api_version.rpartition("/")[0], owner.kind
        versions = [
            objects for _, objects in self._served.values() if (objects.kind.group, objects.kind.name) == wanted
        ]
        if not any(objects.kind.api_version == owner.api_version for objects in versions):
            return False
        for objects in versions:
            if objects.kind.namespaced and not is_dependent_namespaced:
                return False
            found = objects.find(ObjectKey(owner.name, namespace if objects.kind.namespaced else DEFAULT_NAMESPACE))
            if found is not None and found.metadata.uid == owner.uid:
                return False
        return True
