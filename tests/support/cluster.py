"""A small kube-apiserver: lists and watches nodes and pods, patches nodes, and records evictions and events."""

import asyncio
import contextlib
import json

from aiohttp import web
from kubernetes.aio import client


class Cluster:
    def __init__(self):
        self.objects = {"nodes": {}, "pods": {}}
        self.revision, self.history, self.oldest = 0, [], 0
        self.posted, self.refuse, self.eviction_status = [], 0, 201
        self.watch_answer = None
        self._changed = asyncio.Event()
        self._generation = 0

    def put(self, resource, name, uid="u1", **parts):
        metadata = {"name": name, "uid": uid} | ({"namespace": "default"} if resource == "pods" else {})
        known = name in self.objects[resource]
        self.objects[resource][name] = obj = parts | {"metadata": metadata | parts.get("metadata", {})}
        self._emit(resource, "MODIFIED" if known else "ADDED", obj)

    def remove(self, resource, name):
        self._emit(resource, "DELETED", self.objects[resource].pop(name))

    def expire(self):
        """Ends the watches, and forgets what they have not seen."""
        self.oldest, self.history, self._generation = self.revision, [], self._generation + 1
        self._changed.set()

    def _emit(self, resource, type, obj):
        self.revision += 1
        obj["metadata"]["resourceVersion"] = str(self.revision)
        self.history.append((self.revision, resource, json.dumps({"type": type, "object": obj})))
        self._changed.set()

    async def _list(self, request):
        resource = request.match_info["resource"]
        if self.refuse:
            return web.json_response({"message": f"{resource} is forbidden"}, status=self.refuse)
        if not request.query.get("watch"):
            items = list(self.objects[resource].values())
            return web.json_response({"metadata": {"resourceVersion": str(self.revision)}, "items": items})
        if self.watch_answer is not None:
            return web.Response(text=self.watch_answer)
        response, position, generation = web.StreamResponse(), int(request.query["resourceVersion"]), self._generation
        await response.prepare(request)
        if position < self.oldest:
            gone = {"type": "ERROR", "object": {"code": 410, "reason": "Expired", "message": "too old"}}
            await response.write(f"{json.dumps(gone)}\n".encode())
            return response
        while generation == self._generation:
            for revision, kind, line in self.history:
                if revision > position and kind == resource:
                    await response.write(f"{line}\n".encode())
            position = self.revision
            self._changed.clear()
            await self._changed.wait()
        return response

    async def _get_pod(self, request):
        pod = self.objects["pods"].get(request.match_info["name"])
        return web.json_response(pod or {}, status=200 if pod else 404)

    async def _patch_node(self, request):
        patch, node = await request.json(), self.objects["nodes"][request.match_info["name"]]
        if patch["metadata"]["resourceVersion"] != node["metadata"]["resourceVersion"]:
            return web.json_response({}, status=409)
        self.put("nodes", node["metadata"]["name"], status=patch["status"])
        return web.json_response(self.objects["nodes"][request.match_info["name"]])

    async def _post(self, request):
        self.posted.append(body := await request.json())
        return web.json_response(body, status=self.eviction_status if request.path.endswith("eviction") else 201)

    @contextlib.asynccontextmanager
    async def serving(self):
        """Yields a CoreV1Api."""
        app = web.Application()
        app.router.add_get("/api/v1/{resource}", self._list)
        app.router.add_get("/api/v1/namespaces/{namespace}/{resource}", self._list)
        app.router.add_get("/api/v1/namespaces/default/pods/{name}", self._get_pod)
        app.router.add_patch("/api/v1/nodes/{name}/status", self._patch_node)
        app.router.add_post("/api/v1/namespaces/default/{rest:.*}", self._post)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            async with client.ApiClient(client.Configuration(host=f"http://127.0.0.1:{runner.addresses[0][1]}")) as api:
                yield client.CoreV1Api(api)
        finally:
            await runner.cleanup()
