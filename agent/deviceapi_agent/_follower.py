"""The agent's own objects in the cluster, as plain JSON."""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

from deviceapi.errors import ApiError, Expired
from deviceapi.internal.backoff import Backoff
from deviceapi.internal.cluster import Cluster, Document
from deviceapi.internal.resource_versions import revision_of
from deviceapi.internal.tasks import stop_task
from deviceapi.v1alpha1 import ObjectMeta
from deviceapi_agent._troubles import PAUSES, Troubles
from deviceapi_client import InformerStatistics


def version_of(document: Document) -> int:
    return revision_of(document["metadata"]["resourceVersion"])


class Follower:
    """Lists and watches for ever, whatever the cluster answers. It is a `Source` for controllers."""

    def __init__(self, cluster: Cluster, path: str, field_selector: str, troubles: Troubles) -> None:
        self._cluster, self._path, self._query = cluster, path, {"fieldSelector": field_selector}
        self._name, self._troubles = path.rpartition("/")[2], troubles
        self.objects: dict[str, Document] = {}
        self.connected = False
        self.on_connection: Callable[[], None] = lambda: None
        self._problem = self._version = ""
        self._lists = 0
        self._handlers: list[Callable[[Any], object]] = []
        self._synced, self._is_doubted = asyncio.Event(), asyncio.Event()
        self._backoff = Backoff(*PAUSES)

    def take(self, document: Document) -> Document:
        """Also for the answer to a write, which its watch's earlier events then do not undo."""
        name = document["metadata"]["name"]
        if name not in self.objects or version_of(self.objects[name]) < version_of(document):
            self.objects[name] = document
            self._tell(name)
        return document

    def drop(self, document: Document) -> None:
        name = document["metadata"]["name"]
        if name in self.objects and self.objects[name]["metadata"]["uid"] == document["metadata"]["uid"]:
            del self.objects[name]
            self._tell(name)

    def list_again(self) -> None:
        """For when something shows that its objects are not the cluster's."""
        self._is_doubted.set()

    async def run(self) -> None:
        while True:
            following = asyncio.create_task(self._keep_following())
            following.add_done_callback(lambda _: self._is_doubted.set())
            try:
                await self._is_doubted.wait()
                if following.done():
                    following.result()
            finally:
                await stop_task(following)
            self._is_doubted.clear()

    async def _keep_following(self) -> None:
        must_list = True
        while True:
            try:
                if must_list:
                    await self._list()
                must_list = False
                await self._watch()
            except Expired:
                must_list = True
            except ApiError as error:
                self._problem = str(error)
                self._troubles.note(f"watch {self._name}", error)
            finally:
                self.connected = False
            await self._cluster.clock.sleep(self._backoff.next_pause())

    async def _list(self) -> None:
        # From the API server's cache, since its etcd would be read whole for each node. A watch makes up for any lag.
        listed = await self._cluster.get(self._path, self._query | {"resourceVersion": "0"})
        earlier, self.objects = self.objects, {each["metadata"]["name"]: each for each in listed["items"]}
        self._version, self._lists = listed["metadata"]["resourceVersion"], self._lists + 1
        for name in earlier | self.objects:
            self._tell(name)
        self._synced.set()

    async def _watch(self) -> None:
        async for type, document in self._cluster.watch(self._path, self._query, self._version):
            if self.connected:  # Its first bookmark is no proof that the watch works.
                self._backoff.reset()
            else:
                self.on_connection()
            self._version, self.connected, self._problem = document["metadata"]["resourceVersion"], True, ""
            self._troubles.end(f"watch {self._name}")
            if type != "BOOKMARK":
                (self.drop if type == "DELETED" else self.take)(document)

    def _tell(self, name: str) -> None:
        for handler in self._handlers:
            handler(SimpleNamespace(metadata=ObjectMeta(name=name)))

    async def wait_for_sync(self) -> None:
        await self._synced.wait()

    def add_event_handler(self, *, on_add: Callable[[Any], object], on_update: object, on_delete: object) -> Self:
        """A controller only wants to know which name has changed, so every change is told as an addition."""
        self._handlers.append(on_add)
        for name in self.objects:
            on_add(SimpleNamespace(metadata=ObjectMeta(name=name)))
        return self

    def remove(self) -> None:
        """Its controllers all stop together."""
        self._handlers.clear()

    def statistics(self) -> InformerStatistics:
        return InformerStatistics(
            kind=self._name,
            field_selector=self._query["fieldSelector"],
            connected=self.connected,
            problem=self._problem,
            resource_version=self._version,
            objects=len(self.objects),
            lists=self._lists,
        )
