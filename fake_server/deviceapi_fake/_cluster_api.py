"""A fake Kubernetes API server on a loopback port. It does no authorization and no schema validation."""

import asyncio
import contextlib
import functools
import json
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from email.utils import format_datetime
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from deviceapi.clock import Clock
from deviceapi.errors import Invalid
from deviceapi.internal.codec.names import check_label_value, check_qualified_name
from deviceapi_client._failures import report_failure
from deviceapi_fake._cluster_definitions import stored_plural
from deviceapi_fake._cluster_store import (
    GRACE_SECONDS,
    Change,
    ClusterStore,
    Document,
    Key,
    Refusal,
    check_selectors,
    is_selected,
)
from deviceapi_fake._crashes import CLUSTER_OUTAGE
from deviceapi_fake._disruptions import DisruptionBudgets
from deviceapi_fake._isolation import serving_cluster
from deviceapi_fake._strategic_merge import as_merge_patch

T = TypeVar("T")

_PATH = re.compile(
    r"/(?:api/v1|apis/(?P<group>[^/]+)/[^/]+)(?:/namespaces/(?P<namespace>[^/]+))?/(?P<plural>\w+)"
    r"(?:/(?P<name>[^/]+)(?:/(?P<part>status|eviction))?)?"
)


class ClusterApi:
    """Serves a `ClusterStore` over HTTP, with lists, watches, patches and evictions."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.store = ClusterStore(clock)
        self.store.on_change.append(self._wake_matching_watches)
        self._budgets = DisruptionBudgets(self.store)
        self.evicted: list[Key] = []
        """Each pod that an eviction has ended, or is ending."""
        self.calls: list[tuple[str, str]] = []
        """The method and path of every call so far."""
        self.kubeconfig = ""
        """The path of a kubeconfig for this server, while it is serving."""
        self.keeps_device_taints = False
        """Whether ResourceSlices keep their taints. Kubernetes 1.34 drops them under its default feature gates."""
        self.define_kinds: Callable[[], None] = lambda: None
        """Is called before a kind is refused as unknown, since a node may have just begun to serve it."""
        self.failing_with: int | None = None
        self._calls_when_watches_ended = 0
        self._watches: dict[asyncio.Event, Callable[[Key, Document | None], bool]] = {}

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            with tempfile.TemporaryDirectory(prefix="cluster-") as folder:
                self.kubeconfig = _write_kubeconfig(folder, f"http://127.0.0.1:{runner.addresses[0][1]}")
                with serving_cluster(self.kubeconfig):
                    yield
        finally:
            await runner.cleanup()

    def _wake_matching_watches(self, change: Change) -> None:
        for woken, matches in self._watches.items():
            if matches(change.key, change.old) or matches(change.key, change.new):
                woken.set()

    def wake_watches(self) -> None:
        """Wakes every watch, so that those that are behind send a bookmark."""
        for woken in self._watches:
            woken.set()

    def end_watches(self) -> None:
        self._calls_when_watches_ended = len(self.calls)
        self.wake_watches()

    def evict(self, pod: Key, uid: str) -> None:
        """Marks a pod as terminating, unless a disruption budget forbids it. An empty uid matches any pod."""
        self._check_eviction(pod, uid)
        document = self.store.get(pod)
        if "deletionTimestamp" not in document["metadata"]:
            self.evicted.append(pod)
        has_ended = document.get("status", {}).get("phase") in ("Succeeded", "Failed")
        waits_for_a_kubelet = document.get("spec", {}).get("nodeName") and not has_ended
        self.store.request_deletion(pod, (self._grace_of(pod) or GRACE_SECONDS) if waits_for_a_kubelet else 0)

    def _check_eviction(self, pod: Key, uid: str) -> None:
        _check_uid(self.store.get(pod)["metadata"], uid)
        self._budgets.check_eviction(pod)

    def delete(self, key: Key, options: Document) -> Document:
        _check_uid(self.store.get(key)["metadata"], options.get("preconditions", {}).get("uid", ""))
        if options.get("dryRun"):
            return self.store.get(key)
        return self.store.request_deletion(key, int(options.get("gracePeriodSeconds", self._grace_of(key))))

    def _grace_of(self, key: Key) -> int:
        """Only a running pod has a kubelet to end it, and so a grace period."""
        document = self.store.get(key)
        if key.plural != "pods" or document.get("status", {}).get("phase") != "Running":
            return 0
        return int(document["spec"].get("terminationGracePeriodSeconds", GRACE_SECONDS))

    def _admitted(self, key: Key, document: Document) -> Document:
        """Drops the fields of a ResourceSlice that a real API server would drop."""
        if key.plural == "resourceslices":
            devices = document["spec"].get("devices")
            if not devices:
                document["spec"].pop("devices", None)  # Kubernetes omits an empty list from 1.35 on.
            for device in () if self.keeps_device_taints else devices or ():
                device.pop("taints", None)
        return _with_valid_labels(document)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.calls.append((request.method, request.path))
        headers = {"Date": format_datetime(self._clock.now(), usegmt=True)}
        try:
            if self.failing_with:
                raise Refusal(self.failing_with, "", f"{CLUSTER_OUTAGE} {self.failing_with}")
            path = _PATH.fullmatch(request.path)
            plural = path and self._stored_plural(path["group"] or "", path["plural"])
            if not (path and plural):
                raise Refusal(HTTPStatus.NOT_FOUND, "NotFound", "the server could not find the requested resource")
            key = Key(plural, path["namespace"] or "", path["name"] or "")
            check_selectors(plural, *_selectors_of(request))
            if _is_set(request, "watch"):
                return await self._watch(request, key, web.StreamResponse(headers=headers))
            return web.json_response(await self._answer(request, key, path["part"] or ""), headers=headers)
        except Refusal as refusal:
            return web.json_response(refusal.status, status=int(str(refusal.status["code"])), headers=headers)
        except Exception as error:
            # The client gets a 500, which it would retry for ever as an outage.
            if not isinstance(error, ConnectionError):
                report_failure(f"the fake cluster, on {request.method} {request.path},", error, is_retried=False)
            raise

    def _stored_plural(self, group: str, plural: str) -> str | None:
        if not stored_plural(self.store, group, plural):
            self.define_kinds()
        return stored_plural(self.store, group, plural)

    async def _answer(self, request: web.BaseRequest, key: Key, part: str) -> Document:
        store = self.store
        dry_run = "dryRun" in request.query
        match request.method:
            case "POST" if part == "eviction":
                options = (await request.json()).get("deleteOptions", {})
                evict = self._check_eviction if dry_run or "dryRun" in options else self.evict
                evict(key, options.get("preconditions", {}).get("uid", ""))
                return {"kind": "Status", "status": "Success"}
            case "POST" if key.plural == "selfsubjectreviews":
                return {"status": {"userInfo": {"username": "admin"}}}
            case "POST":
                body = self._admitted(key, await request.json())
                metadata = body.get("metadata") or {}
                if not (metadata.get("name") or metadata.get("generateName")):
                    message = "metadata.name: Required value: name or generateName is required"
                    raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "Invalid", message)
                if dry_run:
                    return body
                if not metadata.get("name"):
                    metadata["name"] = f"{metadata['generateName']}{store.version}"
                return store.create(key._replace(name=metadata["name"]), body)
            case "PUT":
                body = self._admitted(key, await request.json())
                return store.replace(key, body, of_status=part == "status", dry_run=dry_run)
            case "PATCH":
                patch = await request.json()
                if "strategic-merge" in request.content_type:
                    patch = as_merge_patch(store.get(key), patch)
                manager = request.headers.get("User-Agent", "").partition("/")[0]
                patch = _with_valid_labels(patch)
                return store.patch(key, patch, of_status=part == "status", manager=manager, dry_run=dry_run)
            case "DELETE":
                return self.delete(key, {**request.query, **(await request.json() if request.body_exists else {})})
            case "GET" if key.name:
                return store.get(key)
            case "GET":
                is_exact = request.query.get("resourceVersionMatch") == "Exact"
                version = int(request.query["resourceVersion"]) if is_exact else store.version
                return {"metadata": {"resourceVersion": str(version)}, "items": self._listed(request, key, version)}
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "", f"the fake cluster has no {request.method}")

    def _listed(self, request: web.BaseRequest, key: Key, version: int) -> list[Document]:
        found = sorted(self.store.as_of(version).items())
        return [document for at, document in found if _matches(request, key, at, document)]

    async def _watch(self, request: web.BaseRequest, key: Key, response: web.StreamResponse) -> web.StreamResponse:
        position = int(request.query.get("resourceVersion") or 0)
        seconds = int(request.query.get("timeoutSeconds") or 0)
        deadline = asyncio.get_running_loop().time() + seconds if seconds else None
        number = len(self.calls)
        await response.prepare(request)
        woken = asyncio.Event()
        self._watches[woken] = functools.partial(_matches, request, key)
        try:
            if not position:  # Without a version, a watch begins with the objects that exist.
                position = self.store.version
                existing = self._listed(request, key, position)
                await _send(response, [{"type": "ADDED", "object": document} for document in existing])
            self.store.check_kept(position)
            while number > self._calls_when_watches_ended:
                woken.clear()
                events = list(self._events(request, key, position))
                is_behind = position < self.store.version
                position = self.store.version
                # A real server sends a bookmark only once a minute. Sending it now lets a test see who has caught up.
                if is_behind and _is_set(request, "allowWatchBookmarks"):
                    events.append({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(position)}}})
                await _send(response, events)
                async with asyncio.timeout_at(deadline):
                    await woken.wait()
        except Refusal as refusal:
            await _send(response, [{"type": "ERROR", "object": refusal.status}])
        except (ConnectionError, TimeoutError):
            pass
        finally:
            del self._watches[woken]
        return response

    def _events(self, request: web.BaseRequest, key: Key, position: int) -> Iterator[Document]:
        for change in self.store.since(position):
            was = _matches(request, key, change.key, change.old)
            is_now = _matches(request, key, change.key, change.new)
            if is_now:
                yield {"type": "MODIFIED" if was else "ADDED", "object": change.new}
            elif was and change.old:
                metadata = change.old["metadata"] | {"resourceVersion": str(change.version)}
                yield {"type": "DELETED", "object": change.old | {"metadata": metadata}}


async def _send(response: web.StreamResponse, events: list[Document]) -> None:
    await response.write("".join(f"{json.dumps(event)}\n" for event in events).encode())


def _is_set(request: web.BaseRequest, option: str) -> bool:
    return request.query.get(option, "").lower() not in ("", "0", "false")


def _with_valid_labels(body: T) -> T:
    """Returns the object or the patch, unless a real API server would refuse its labels."""
    labels = (body.get("metadata") or {}).get("labels") if isinstance(body, dict) else None
    try:
        for name, value in (labels or {}).items():
            check_qualified_name(name, "metadata.labels")
            check_label_value(value or "", "metadata.labels")
    except Invalid as error:
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "Invalid", str(error)) from None
    return body


def _check_uid(metadata: Document, uid: str) -> None:
    if uid not in ("", metadata["uid"]):
        raise Refusal(HTTPStatus.CONFLICT, "Conflict", "the UID in the precondition does not match", metadata["name"])


def _matches(request: web.BaseRequest, scope: Key, key: Key, document: Document | None) -> bool:
    if key.plural != scope.plural or scope.namespace not in ("", key.namespace):
        return False
    return is_selected(document, *_selectors_of(request))


def _selectors_of(request: web.BaseRequest) -> tuple[str, str]:
    return request.query.get("labelSelector", ""), request.query.get("fieldSelector", "")


def _write_kubeconfig(folder: str, url: str) -> str:
    """Writes a kubeconfig for the server at `url`, and returns its path."""
    context = {"name": "fake", "context": {"cluster": "fake", "user": "fake"}}
    parts = {"clusters": [{"name": "fake", "cluster": {"server": url}}], "users": [{"name": "fake", "user": {}}]}
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "fake", "contexts": [context], **parts}
    path = Path(folder, "kubeconfig")
    path.write_text(json.dumps(config))
    return str(path)
