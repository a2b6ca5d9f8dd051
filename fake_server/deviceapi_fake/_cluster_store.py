"""The storage of the fake Kubernetes API server."""

import copy
import re
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from http import HTTPStatus
from typing import Any, NamedTuple

import jsonpatch
import jsonpointer

from deviceapi.clock import Clock
from deviceapi.errors import Invalid
from deviceapi.internal.codec.patch import merge
from deviceapi.selectors import matches_labels

Document = dict[str, Any]

GRACE_SECONDS = 30
"""A pod's default grace period."""

_SET_BY_THE_SERVER = ("uid", "namespace", "resourceVersion", "creationTimestamp", "deletionTimestamp")
_WITH_A_GENERATION = ("cronjobs", "daemonsets", "deployments", "jobs", "replicasets", "statefulsets")
_FALSE_IF_UNSET = ("spec.hostNetwork", "spec.unschedulable")
_FIELD_TERM = re.compile(r"([\w.]+)(!=|==?)((?:\\.|[^\\,])*)")
# Field selectors of other kinds may name any field here.
_SELECTABLE_FIELDS = {
    "nodes": "metadata.name spec.unschedulable",
    "pods": (
        "metadata.name metadata.namespace spec.hostNetwork spec.nodeName spec.restartPolicy spec.schedulerName "
        "spec.serviceAccountName status.nominatedNodeName status.phase status.podIP status.podIPs"
    ),
}


class Refusal(Exception):
    """An error response, with its Kubernetes Status document."""

    def __init__(self, code: int, reason: str, message: str, name: str = "") -> None:
        self.status = {"kind": "Status", "code": int(code), "reason": reason, "message": message}
        self.status["details"] = {"name": name}


class Key(NamedTuple):
    plural: str
    """It is PLURAL.GROUP for a kind that is neither Kubernetes' nor ours."""
    namespace: str
    name: str


class Change(NamedTuple):
    """One write, as a watch reports it. `old` is None for a creation, and `new` is None for a deletion."""

    version: int
    key: Key
    old: Document | None
    new: Document | None


class ClusterStore:
    """Keeps JSON documents, and the history of their changes. A stored document is never modified in place."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.objects: dict[Key, Document] = {}
        self.history: list[Change] = []
        self.version = 1
        self.oldest_version = 1
        self.on_change: list[Callable[[Change], None]] = []

    def get(self, key: Key) -> Document:
        if key not in self.objects:
            raise Refusal(HTTPStatus.NOT_FOUND, "NotFound", f'{key.plural} "{key.name}" not found', key.name)
        return self.objects[key]

    def as_of(self, version: int) -> dict[Key, Document]:
        self.check_kept(version)
        objects = dict(self.objects)
        for change in reversed(self.since(version)):
            objects.pop(change.key, None)
            objects |= {change.key: change.old} if change.old else {}
        return objects

    def since(self, version: int) -> list[Change]:
        return self.history[max(version - 1, 0) :]

    def check_kept(self, version: int) -> None:
        if version < self.oldest_version:
            raise Refusal(HTTPStatus.GONE, "Expired", f"too old resource version: {version}")

    def uid_of_pod(self, namespace: str, name: str) -> str:
        """Returns the pod's uid, or "" if there is no such pod."""
        pod = self.objects.get(Key("pods", namespace, name))
        return pod["metadata"]["uid"] if pod else ""

    def create(self, key: Key, document: Document) -> Document:
        if key in self.objects:
            raise Refusal(HTTPStatus.CONFLICT, "AlreadyExists", f'{key.plural} "{key.name}" already exists', key.name)
        identity = {"uid": str(uuid.uuid4()), "creationTimestamp": f"{self._clock.now():%Y-%m-%dT%H:%M:%SZ}"}
        metadata = document["metadata"] | identity | ({"namespace": key.namespace} if key.namespace else {})
        if key.plural in _WITH_A_GENERATION:
            metadata["generation"] = 1
        return self._put(key, document | {"metadata": metadata})

    def patch(self, key: Key, patch: Any, *, of_status: bool, manager: str = "", dry_run: bool = False) -> Document:
        old = self.get(key)
        try:
            new = jsonpatch.apply_patch(old, patch) if isinstance(patch, list) else merge(old, patch)
        except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException) as error:
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "Invalid", str(error)) from None
        return self.replace(key, new, of_status=of_status, manager=manager, dry_run=dry_run)

    def replace(
        self, key: Key, new: Document, *, of_status: bool = False, manager: str = "", dry_run: bool = False
    ) -> Document:
        old = self.get(key)
        if new["metadata"].get("resourceVersion") not in (None, old["metadata"]["resourceVersion"]):
            raise Refusal(HTTPStatus.CONFLICT, "Conflict", "the object has been modified", key.name)
        own = {name: value for name, value in old["metadata"].items() if name in _SET_BY_THE_SERVER}
        new = new | {"metadata": own | new["metadata"]}
        status = (new if of_status else old).get("status")
        # A write to a Node's status may also change its metadata, as the kubelet's does.
        metadata = (old if of_status and key.plural != "nodes" else new)["metadata"]
        new = {**(old if of_status else new), "metadata": metadata, "status": status}
        new = {part: value for part, value in new.items() if value is not None}
        if key.plural in _WITH_A_GENERATION:
            generation = old["metadata"]["generation"] + (new.get("spec") != old.get("spec"))
            new["metadata"] = new["metadata"] | {"generation": generation}
        if new == old:
            return old
        if of_status and manager:
            new["metadata"] = self._noting_status_writer(new["metadata"], manager)
        if dry_run:
            return new
        stored = self._put(key, new)
        if "deletionTimestamp" in stored["metadata"] and _may_go(stored["metadata"]):
            self.delete(key)
        return stored

    def _noting_status_writer(self, metadata: Document, manager: str) -> Document:
        """Of `managedFields`, this keeps only who has changed the status, and when."""
        others = [each for each in metadata.get("managedFields", ()) if each.get("manager") != manager]
        time = f"{self._clock.now():%Y-%m-%dT%H:%M:%SZ}"
        entry = {"manager": manager, "operation": "Update", "subresource": "status", "time": time}
        return metadata | {"managedFields": [*others, entry]}

    def request_deletion(self, key: Key, grace_seconds: int = 0) -> Document:
        """Deletes an object or, while it has a finalizer or a grace period, marks it as terminating."""
        metadata = self.get(key)["metadata"]
        grace_seconds = min(grace_seconds, metadata.get("deletionGracePeriodSeconds", grace_seconds))
        if _may_go(metadata | {"deletionGracePeriodSeconds": grace_seconds}):
            return self.delete(key)
        deadline = f"{self._clock.now() + timedelta(seconds=grace_seconds):%Y-%m-%dT%H:%M:%SZ}"
        marks = {"deletionTimestamp": metadata.get("deletionTimestamp", deadline)}
        return self.patch(key, {"metadata": marks | {"deletionGracePeriodSeconds": grace_seconds}}, of_status=False)

    def all_of(self, plural: str, namespace: str) -> dict[Key, Document]:
        return {key: document for key, document in self.objects.items() if key[:2] == (plural, namespace)}

    def delete(self, key: Key) -> Document:
        """Deletes an object and, as the garbage collector would, the objects whose last owner it was."""
        old = self.get(key)
        self._record(key, old, None)
        for other, document in list(self.objects.items()):
            owners = [owner["uid"] for owner in document["metadata"].get("ownerReferences", ())]
            if old["metadata"]["uid"] in owners and other in self.objects and not self._has_any_of(owners):
                self.request_deletion(other)
        return old

    def _has_any_of(self, uids: list[str]) -> bool:
        return any(document["metadata"]["uid"] in uids for document in self.objects.values())

    def _put(self, key: Key, document: Document) -> Document:
        new = copy.deepcopy(document)
        if key.plural in ("gpus", "gpunodes") and len(new.setdefault("spec", {}).setdefault("requests", [])) > 32:
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "Invalid", "spec.requests: must have at most 32 items")
        new["metadata"]["resourceVersion"] = str(self.version + 1)
        self._record(key, self.objects.get(key), new)
        return new

    def _record(self, key: Key, old: Document | None, new: Document | None) -> None:
        self.version += 1
        change = Change(self.version, key, old, new)
        self.history.append(change)
        self.objects.pop(key, None)
        self.objects |= {key: new} if new else {}
        for callback in self.on_change:
            callback(change)


def _may_go(metadata: Document) -> bool:
    """Returns whether nothing holds up the deletion of an object."""
    return not metadata.get("finalizers") and metadata.get("deletionGracePeriodSeconds") == 0


def check_selectors(plural: str, labels: str, fields: str) -> None:
    """Refuses a malformed selector, and a field by which the kind cannot be selected."""
    try:
        matches_labels(labels, {})
    except Invalid as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, "BadRequest", str(error)) from None
    if _FIELD_TERM.sub("", fields).strip(","):
        raise Refusal(HTTPStatus.BAD_REQUEST, "BadRequest", f"invalid field selector: {fields!r}")
    for path, _, _ in _terms(fields):
        if plural in _SELECTABLE_FIELDS and path not in _SELECTABLE_FIELDS[plural].split():
            raise Refusal(HTTPStatus.BAD_REQUEST, "BadRequest", f"field label not supported: {path}")


def is_selected(document: Document | None, labels: str, fields: str) -> bool:
    if document is None or not matches_labels(labels, document["metadata"].get("labels", {})):
        return False
    return all((_field(document, path) == value) == is_equal for path, is_equal, value in _terms(fields))


def _terms(fields: str) -> Iterator[tuple[str, bool, str]]:
    for path, operator, value in _FIELD_TERM.findall(fields):
        yield path, operator != "!=", re.sub(r"\\(.)", r"\1", value)


def _field(document: Any, path: str) -> str:
    for step in ("source.component" if path == "source" else path).split("."):
        document = document.get(step, {})
    if path in _FALSE_IF_UNSET:
        return "true" if document else "false"
    return str(document or "")
