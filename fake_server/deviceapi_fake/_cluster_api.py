"""A stand-in for a Kubernetes API server, on a loopback port. It checks no rights and no schemas."""

import asyncio
import contextlib
import functools
import json
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import timedelta
from email.utils import format_datetime
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from deviceapi.clock import Clock
from deviceapi_fake._cluster_store import ClusterStore, Document, Key, Refusal, is_selected

_GRACE = timedelta(seconds=30)
_PATH = re.compile(
    r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/(?P<namespace>[^/]+))?/(?P<plural>\w+)"
    r"(?:/(?P<name>[^/]+)(?:/(?P<part>status|eviction))?)?"
)


class ClusterApi:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.store = ClusterStore(clock)
        self.store.on_change = self._wake_those_concerned
        self.calls: list[tuple[str, str]] = []
        """Each one's method and path."""
        self.kubeconfig = ""
        """While it serves, the path of a file that leads here."""
        self.keeps_device_taints = False
        """As with Kubernetes 1.34's default feature gates."""
        self.failing_with: int | None = None
        self.watches_began_after = 0
        """Those that began before this many calls end."""
        self._watches: dict[asyncio.Event, Callable[[Key, Document | None], bool]] = {}

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            with tempfile.TemporaryDirectory(prefix="cluster-") as folder:
                (path := Path(folder, "kubeconfig")).write_text(
                    _kubeconfig(f"http://127.0.0.1:{runner.addresses[0][1]}")
                )
                self.kubeconfig = str(path)
                yield
        finally:
            await runner.cleanup()

    def _wake_those_concerned(self) -> None:
        change = self.store.history[-1]
        for woken, is_asked_for in self._watches.items():
            if is_asked_for(change.key, change.old) or is_asked_for(change.key, change.new):
                woken.set()

    def wake_watches(self) -> None:
        """Each that is behind then sends a bookmark."""
        for woken in self._watches:
            woken.set()

    def end_watches(self) -> None:
        self.watches_began_after = len(self.calls)
        self.wake_watches()

    def evict(self, pod: Key, uid: str) -> Document:
        """It only begins to end. A disruption budget counts by its status alone, as it does on a real server."""
        metadata = self.store.get(pod)["metadata"]
        if metadata["uid"] != uid:
            raise Refusal(HTTPStatus.CONFLICT, "Conflict", "the UID in the precondition does not match", pod.name)
        labels = metadata.get("labels", {}).items()
        budgets = {
            key.name: each
            for key, each in self.store.objects.items()
            if key[:2] == ("poddisruptionbudgets", pod.namespace)
        }
        for name, budget in budgets.items():
            if (
                budget["spec"]["selector"]["matchLabels"].items() <= labels
                and not budget["status"]["disruptionsAllowed"]
            ):
                refusal = Refusal(HTTPStatus.TOO_MANY_REQUESTS, "TooManyRequests", "Cannot evict pod")
                cause = {"reason": "DisruptionBudget", "message": f"The disruption budget {name} needs more"}
                refusal.status["details"] = {"causes": [cause]}
                raise refusal
        deadline = f"{self._clock.now() + _GRACE:%Y-%m-%dT%H:%M:%SZ}"
        return self.store.patch(pod, {"metadata": {"deletionTimestamp": deadline}}, of_status=False)

    def _admitted(self, key: Key, document: Document) -> Document:
        if key.plural == "resourceslices":
            devices = document["spec"].get("devices")
            if not devices:
                document["spec"].pop("devices", None)  # As from Kubernetes 1.35.
            for device in () if self.keeps_device_taints else devices or ():
                device.pop("taints", None)
        return document

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.calls.append((request.method, request.path))
        headers = {"Date": format_datetime(self._clock.now(), usegmt=True)}
        try:
            if self.failing_with:
                raise Refusal(self.failing_with, "", f"the fake cluster answers {self.failing_with}")
            path = _PATH.fullmatch(request.path)
            if not path:
                raise Refusal(HTTPStatus.NOT_FOUND, "NotFound", "the server could not find the requested resource")
            key = Key(path["plural"], path["namespace"] or "", path["name"] or "")
            if request.query.get("watch"):
                return await self._watch(request, key, web.StreamResponse(headers=headers))
            return web.json_response(await self._answer(request, key, path["part"] or ""), headers=headers)
        except Refusal as refusal:
            return web.json_response(refusal.status, status=int(str(refusal.status["code"])), headers=headers)

    async def _answer(self, request: web.BaseRequest, key: Key, part: str) -> Document:
        store = self.store
        match request.method:
            case "POST" if part == "eviction":
                return self.evict(key, (await request.json())["deleteOptions"]["preconditions"]["uid"])
            case "POST" if key.plural == "selfsubjectreviews":
                return {"status": {"userInfo": {}}}
            case "POST":
                body = self._admitted(key, await request.json())
                if "dryRun" in request.query:
                    return body
                metadata = body["metadata"]
                if "name" not in metadata:
                    metadata["name"] = f"{metadata['generateName']}{store.version}"
                return store.create(key._replace(name=metadata["name"]), body)
            case "PUT":
                return store.replace(key, self._admitted(key, await request.json()))
            case "PATCH":
                return store.patch(key, await request.json(), of_status=part == "status")
            case "DELETE":
                return store.delete(key)
            case "GET" if key.name:
                return store.get(key)
            case "GET":
                is_exact = request.query.get("resourceVersionMatch") == "Exact"
                version = int(request.query["resourceVersion"]) if is_exact else store.version
                found = sorted(store.as_of(version).items())
                items = [document for at, document in found if _is_asked_for(request, key, at, document)]
                return {"metadata": {"resourceVersion": str(version)}, "items": items}
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "", f"the fake cluster has no {request.method}")

    async def _watch(self, request: web.BaseRequest, key: Key, response: web.StreamResponse) -> web.StreamResponse:
        position = int(request.query["resourceVersion"])
        number = len(self.calls)
        await response.prepare(request)
        woken = asyncio.Event()
        self._watches[woken] = functools.partial(_is_asked_for, request, key)
        try:
            self.store.check_kept(position)
            while number > self.watches_began_after:
                woken.clear()
                events = list(self._events(request, key, position))
                is_behind = position < self.store.version
                position = self.store.version
                if is_behind:  # A real one says so only once a minute. This way a test can tell who has caught up.
                    events.append({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(position)}}})
                await response.write("".join(f"{json.dumps(event)}\n" for event in events).encode())
                await woken.wait()
        except Refusal as refusal:
            await response.write(f"{json.dumps({'type': 'ERROR', 'object': refusal.status})}\n".encode())
        except ConnectionError:
            pass
        finally:
            del self._watches[woken]
        return response

    def _events(self, request: web.BaseRequest, key: Key, position: int) -> Iterator[Document]:
        for change in self.store.since(position):
            was, is_now = (_is_asked_for(request, key, change.key, each) for each in (change.old, change.new))
            if is_now:
                yield {"type": "MODIFIED" if was else "ADDED", "object": change.new}
            elif was and change.old:
                metadata = change.old["metadata"] | {"resourceVersion": str(change.version)}
                yield {"type": "DELETED", "object": change.old | {"metadata": metadata}}


def _is_asked_for(request: web.BaseRequest, scope: Key, key: Key, document: Document | None) -> bool:
    if key.plural != scope.plural or scope.namespace not in ("", key.namespace):
        return False
    return is_selected(document, *(request.query.get(name, "") for name in ("labelSelector", "fieldSelector")))


def _kubeconfig(url: str) -> str:
    context = {"name": "fake", "context": {"cluster": "fake", "user": "fake"}}
    parts = {"clusters": [{"name": "fake", "cluster": {"server": url}}], "users": [{"name": "fake", "user": {}}]}
    return json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "fake", "contexts": [context], **parts})
