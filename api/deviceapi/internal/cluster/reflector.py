"""Keeps a cache of a cluster's objects up to date, by listing and then watching. It needs the `kubernetes` extra."""

import abc
import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Generic, NamedTuple, TypeVar

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, Expired
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.codec.resource_versions import FROM_THE_CACHE, revision_of
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.tasks import stop_task

T = TypeVar("T")


def version_of(document: Document) -> int:
    return revision_of(document["metadata"]["resourceVersion"])


class WatchEvent(NamedTuple, Generic[T]):
    """One event of a watch, with the resource version from which the watch could resume after it."""

    type: str
    """ADDED, MODIFIED, DELETED or BOOKMARK."""
    object: T
    version: str


class Reflector(abc.ABC, Generic[T]):
    """The list-and-watch loop, which retries every `ApiError` with back-off.

    A subclass makes the requests and stores the objects.
    """

    lists_after_every_error = False
    """Otherwise a watch resumes from its last version, unless that has expired."""

    def __init__(self, backoff: Backoff, clock: Clock) -> None:
        self._backoff = backoff
        self._clock = clock
        self.connected = False
        self.problem = ""
        """The last error, until a watch works again."""
        self.version = ""
        self.lists = 0
        self.on_connection: Callable[[], None] = lambda: None
        self.on_error: Callable[[ApiError], None] = lambda error: None
        """Is called before `problem` is updated. It may raise the error, to end `run`."""
        self._must_restart = asyncio.Event()

    async def run(self) -> None:
        """Lists and watches until it is cancelled."""
        while True:
            task = asyncio.create_task(self._list_and_watch())
            task.add_done_callback(lambda _: self._must_restart.set())
            try:
                await self._must_restart.wait()
                if task.done():
                    task.result()
            finally:
                await stop_task(task)
            self._must_restart.clear()

    def list_again(self) -> None:
        """Abandons the watch and lists afresh. Call it on evidence that the cache differs from the cluster."""
        self._must_restart.set()

    async def _list_and_watch(self) -> None:
        must_list = True
        while True:
            try:
                if must_list:
                    self.version = await self._list()
                    self.lists += 1
                must_list = self.lists_after_every_error
                async with contextlib.aclosing(self._watch()) as events:
                    async for event in events:
                        self._receive(event)
            except Expired:
                must_list = True
            except ApiError as error:
                self.on_error(error)
                self.problem = str(error)
            finally:
                self.connected = False
            await self._clock.sleep(self._backoff.next_pause())

    def _receive(self, event: WatchEvent[T]) -> None:
        if self.connected:
            self._backoff.reset()
        else:  # The first bookmark only shows that the watch has begun, not that it works, so the back-off stays.
            self.on_connection()
        self.version = event.version
        self.connected = True
        self.problem = ""
        self._apply(event)

    @abc.abstractmethod
    async def _list(self) -> str:
        """Replaces the stored objects, and returns the list's resource version."""

    @abc.abstractmethod
    def _watch(self) -> AsyncGenerator[WatchEvent[T], None]:
        """Yields the events after `version`. It ends only by raising an error."""

    @abc.abstractmethod
    def _apply(self, event: WatchEvent[T]) -> None:
        """Updates the stored objects."""


class JsonReflector(Reflector[Document]):
    """Caches the objects that a field selector matches, by name, as plain JSON."""

    def __init__(self, cluster: Cluster, path: str, field_selector: str, backoff: Backoff) -> None:
        super().__init__(backoff, cluster.clock)
        self._cluster = cluster
        self._path = path
        self._query = {"fieldSelector": field_selector}
        self.objects: dict[str, Document] = {}
        self.on_change: Callable[[str], None] = lambda name: None
        self._synced = asyncio.Event()

    async def wait_for_sync(self) -> None:
        await self._synced.wait()

    def take(self, document: Document) -> Document:
        """Caches the object unless a newer version is cached, and returns it.

        Pass it the response to a write, too. Older events that the watch has yet to deliver do not undo that.
        """
        name = document["metadata"]["name"]
        if name not in self.objects or version_of(self.objects[name]) < version_of(document):
            self.objects[name] = document
            self.on_change(name)
        return document

    def drop(self, document: Document) -> None:
        """Removes the object from the cache, unless another one has taken its name."""
        name = document["metadata"]["name"]
        if name in self.objects and self.objects[name]["metadata"]["uid"] == document["metadata"]["uid"]:
            del self.objects[name]
            self.on_change(name)

    async def _list(self) -> str:
        listed = await self._cluster.get(self._path, self._query | FROM_THE_CACHE)  # The watch makes up for any lag.
        earlier = self.objects
        self.objects = {document["metadata"]["name"]: document for document in listed["items"]}
        for name in earlier | self.objects:
            self.on_change(name)
        self._synced.set()
        return str(listed["metadata"]["resourceVersion"])

    async def _watch(self) -> AsyncGenerator[WatchEvent[Document], None]:
        async with contextlib.aclosing(self._cluster.watch(self._path, self._query, self.version)) as events:
            async for type, document in events:
                yield WatchEvent(type, document, document["metadata"]["resourceVersion"])

    def _apply(self, event: WatchEvent[Document]) -> None:
        if event.type == "DELETED":
            self.drop(event.object)
        elif event.type != "BOOKMARK":
            self.take(event.object)
