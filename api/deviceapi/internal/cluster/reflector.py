"""Some of a cluster's objects, kept as plain JSON. It needs the `kubernetes` extra."""

import asyncio
from collections.abc import Callable

from deviceapi.errors import ApiError, Expired
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.tasks import stop_task


def version_of(document: Document) -> int:
    return revision_of(document["metadata"]["resourceVersion"])


class JsonReflector:
    """Lists and watches for ever, whatever the cluster answers."""

    def __init__(self, cluster: Cluster, path: str, field_selector: str, backoff: Backoff) -> None:
        self._cluster = cluster
        self._path = path
        self._query = {"fieldSelector": field_selector}
        self._backoff = backoff
        self.objects: dict[str, Document] = {}
        self.connected = False
        self.problem = self.version = ""
        self.lists = 0
        self.on_change: Callable[[str], None] = lambda name: None
        self.on_connection: Callable[[], None] = lambda: None
        self._synced = asyncio.Event()
        self._is_doubted = asyncio.Event()

    def take(self, document: Document) -> Document:
        """Also for the answer to a write, which its watch's earlier events then do not undo."""
        name = document["metadata"]["name"]
        if name not in self.objects or version_of(self.objects[name]) < version_of(document):
            self.objects[name] = document
            self.on_change(name)
        return document

    def drop(self, document: Document) -> None:
        name = document["metadata"]["name"]
        if name in self.objects and self.objects[name]["metadata"]["uid"] == document["metadata"]["uid"]:
            del self.objects[name]
            self.on_change(name)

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
                self.problem = str(error)
                self._failed(error)
            finally:
                self.connected = False
            await self._cluster.clock.sleep(self._backoff.next_pause())

    async def _list(self) -> None:
        # From the API server's cache, since its etcd would be read whole for each node. A watch makes up for any lag.
        listed = await self._cluster.get(self._path, self._query | {"resourceVersion": "0"})
        earlier = self.objects
        self.objects = {each["metadata"]["name"]: each for each in listed["items"]}
        self.version = listed["metadata"]["resourceVersion"]
        self.lists = self.lists + 1
        for name in earlier | self.objects:
            self.on_change(name)
        self._synced.set()

    async def _watch(self) -> None:
        async for type, document in self._cluster.watch(self._path, self._query, self.version):
            if self.connected:  # Its first bookmark is no proof that the watch works.
                self._backoff.reset()
            else:
                self.on_connection()
            self.version = document["metadata"]["resourceVersion"]
            self.connected = True
            self.problem = ""
            self._works()
            if type != "BOOKMARK":
                (self.drop if type == "DELETED" else self.take)(document)

    async def wait_for_sync(self) -> None:
        await self._synced.wait()

    def _failed(self, error: ApiError) -> None:
        """For a subclass that tells someone."""

    def _works(self) -> None:
        """Likewise, at each event."""
