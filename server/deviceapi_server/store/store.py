"""One store for every kind. A write is acknowledged, and shown to readers, only once it is on disk."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from deviceapi.errors import Expired, Unavailable
from deviceapi.keys import ObjectKey
from deviceapi.runtime import Kind
from deviceapi_server.store.disk import Contents, Disk, DiskError, Row
from deviceapi_server.store.history import Event
from deviceapi_server.store.keeper import DiskKeeper
from deviceapi_server.store.table import Table
from deviceapi_server.store.transaction import Change, Transaction
from deviceapi_server.system.parts import Part, Recorder, Statistic
from deviceapi_server.system.triggers import Timer
from deviceapi_server.system.worker import Worker, settle

log = logging.getLogger(__name__)

# Staging runs on the event loop, so a group is bounded in time. Writers past the queue's limit are turned away.
_STAGING_SECONDS = 0.005
MAX_WAITING_WRITES = 10_000
# How often a disk with no writes is checked, or tried again.
_CHECK_SECONDS = 1.0
_CLOSE_SECONDS = 0.4

FollowUp = Callable[[Transaction, Table, Event, str], None]


class _Write(NamedTuple):
    kind: Kind
    key: ObjectKey
    change: Change
    limited: bool
    writer: str
    result: asyncio.Future[bytes]


class Store(Part):
    """Every kind's objects, under one rising revision.

    Writes are applied in the order in which they came, and those that arrive during a commit share the next. While the
    disk fails, writes fail and reads go on. With no disk, a write takes effect at once.
    """

    def __init__(
        self, kinds: Sequence[Kind], contents: Contents | None, disk: tuple[Disk, Worker] | None, recorder: Recorder
    ) -> None:
        # Revisions follow the clock, so one from a lost database, or from a restored one's future, is not reused.
        now = time.time_ns() // 1000
        self.revision = contents.revision if contents else now
        self._issued = max(self.revision, now)
        self._never_issued = range(self.revision + 1, self._issued + 1)
        rows = contents.rows if contents else []
        self.tables: dict[Kind, Table] = {}
        self._unserved_rows = list(rows)
        for kind in kinds:
            self.take_kind(kind)
        self._keeper = DiskKeeper(*disk, self._stored_rows, self._refuse_waiting) if disk else None
        self.follow_up: FollowUp = lambda *_: None
        """It is called with each change as that is staged, and may stage more, which are then committed with it."""
        self._recorder = recorder
        self._waiting: deque[_Write] = deque()
        self._standing_still: Collection[str] = ()
        self._commit_has_ended = asyncio.Event()
        self._commit_has_ended.set()
        self._has_waiting = asyncio.Event()
        self._check_timer = Timer(self._check_now)
        self._must_check = False
        self._closed = False

    def objects_of(self, resource: str) -> dict[ObjectKey, bytes]:
        """Returns the stored objects of that resource, even if its kind is not served."""
        if table := self._table_of(resource):
            return dict(table.objects)
        return {row.key: row.data for row in self._unserved_rows if row.resource == resource and row.data}

    def take_kind(self, kind: Kind) -> None:
        """Serves the kind, in place of any earlier schema of its name. It must be able to decode what is stored."""
        if table := self._table_of(kind.resource):
            del self.tables[table.kind]
            table.kind = kind
        self.tables[kind] = table or Table(kind, self.objects_of(kind.resource), self.revision)
        self._unserved_rows = [row for row in self._unserved_rows if row.resource != kind.resource]

    @contextlib.asynccontextmanager
    async def standing_still(self, resources: Collection[str]) -> AsyncIterator[None]:
        """Inside the block, writes of these kinds are refused, and none is on its way to the disk."""
        self._standing_still = resources
        try:
            await self._commit_has_ended.wait()
            yield
        finally:
            self._standing_still = ()

    def table_for(self, kind: Kind) -> Table:
        """Returns the kind's table, or raises Unavailable if its schema has been replaced since the call began."""
        if kind not in self.tables:
            raise Unavailable(f"the schema of {kind.name} has just been replaced; try again")
        return self.tables[kind]

    def _table_of(self, resource: str) -> Table | None:
        return next((table for kind, table in self.tables.items() if kind.resource == resource), None)

    def problems(self) -> dict[str, str]:
        return {"store": self._keeper.problem if self._keeper else ""}

    def statistics(self) -> Iterator[Statistic]:
        counts: dict[tuple[str, ...], float] = {(kind.name,): len(table.objects) for kind, table in self.tables.items()}
        yield Statistic("objects", "Stored objects", ("kind",), counts)

    @property
    def waiting_writes(self) -> int:
        return len(self._waiting)

    def check_issued(self, revision: int) -> None:
        if revision > self.revision or revision in self._never_issued:
            raise Expired(f"resource version {revision} was never issued by this store; list again")

    async def write(
        self, kind: Kind, key: ObjectKey, change: Change, *, limited: bool = True, writer: str = ""
    ) -> bytes:
        """Applies `change` atomically. Returns the object, encoded. The server's own writes are not `limited`."""
        if self._closed:
            raise Unavailable("the server is stopping")
        write = _Write(kind, key, change, limited, writer, asyncio.get_running_loop().create_future())
        if self._keeper is None:
            transaction = Transaction(self._issued)
            data = self._stage_one(transaction, write)
            self._publish(transaction)
            return data
        if self._keeper.is_hung:
            raise _failing(self._keeper.problem)
        if limited and self.waiting_writes >= MAX_WAITING_WRITES:
            raise Unavailable(f"the limit of {MAX_WAITING_WRITES} writes waiting for the disk is reached; try again")
        self._waiting.append(write)
        self._has_waiting.set()
        return await write.result

    def _publish(self, transaction: Transaction) -> None:
        if transaction.events:
            self.revision = self._issued = transaction.revision
        for table, event in transaction.events:
            table.apply(event)

    async def run(self) -> None:
        if self._keeper is None:
            return
        outcomes: list[tuple[_Write, bytes, Exception | None]] = []
        try:
            while True:
                self._check_timer.start(_CHECK_SECONDS)
                await self._wait_for_writes()
                transaction = Transaction(self._issued)
                outcomes = self._stage(transaction)
                self._commit_has_ended.clear()
                try:
                    if transaction.events or (self._must_check and not outcomes):
                        self._must_check = False
                        revision = transaction.revision if transaction.events else self.revision
                        # A commit that fails may still have reached the disk, so its revisions are spent either way.
                        self._issued = transaction.revision
                        started = time.monotonic()
                        await self._keeper.save(revision, transaction.rows)
                        if transaction.events:
                            self._recorder.commit(time.monotonic() - started)
                except DiskError as error:
                    outcomes = [(write, b"", _failing(error)) for write, _, _ in outcomes]
                else:
                    self._publish(transaction)
                self._commit_has_ended.set()
                for write, data, failure in outcomes:
                    settle(write.result, data, failure)
        finally:
            self._closed = True
            self._check_timer.cancel()
            for write in [*(write for write, _, _ in outcomes), *self._waiting]:
                settle(write.result, b"", Unavailable("the server is stopping"))

    async def check_disk_once_more(self) -> None:
        """Restores a lost database after `run` has ended, since the copy in memory may by now be the only one."""
        if self._keeper and not self._keeper.problem:
            with contextlib.suppress(DiskError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._keeper.save(self.revision, [])

    def _check_now(self) -> None:
        self._must_check = True
        self._has_waiting.set()

    async def _wait_for_writes(self) -> None:
        if self._waiting or self._must_check:
            await asyncio.sleep(0)  # Writes that change nothing never wait for the disk, and must not starve the loop.
            return
        self._has_waiting.clear()
        await self._has_waiting.wait()

    def _stage(self, transaction: Transaction) -> list[tuple[_Write, bytes, Exception | None]]:
        outcomes: list[tuple[_Write, bytes, Exception | None]] = []
        deadline = time.monotonic() + _STAGING_SECONDS
        while self._waiting and (not outcomes or time.monotonic() < deadline):
            write = self._waiting.popleft()
            if write.result.cancelled():
                continue
            try:
                outcomes.append((write, self._stage_one(transaction, write), None))
            except Exception as error:
                # A refusal waits for the commit too, since it may rest on a write of this group.
                outcomes.append((write, b"", error))
        return outcomes

    def _stage_one(self, transaction: Transaction, write: _Write) -> bytes:
        if write.kind.resource in self._standing_still:
            raise Unavailable(f"the schema of {write.kind.name} is being replaced; try again")
        revision = transaction.revision
        data = transaction.stage(self.table_for(write.kind), write.key, write.change, limited=write.limited)
        if transaction.revision != revision:
            try:
                self.follow_up(transaction, *transaction.events[-1], write.writer)
            except Exception:  # The write is staged, and matters more than its history.
                log.exception("A change of %s is missing from the history", write.key)
        return data

    def _stored_rows(self) -> Iterator[Row]:
        yield from self._unserved_rows
        for kind, table in list(self.tables.items()):
            yield from (Row(kind.resource, key, data) for key, data in table.objects.items())

    def _refuse_waiting(self) -> None:
        """Fails the queued writes. Those in the commit that hangs keep waiting, since it may yet succeed."""
        while self._waiting:
            settle(self._waiting.popleft().result, b"", _failing(self.problems()["store"]))


def _failing(cause: object) -> Unavailable:
    return Unavailable(f"nothing was written, because the server's disk is failing: {cause}")


@contextlib.asynccontextmanager
async def open_store(
    kinds: Sequence[Kind], disk: Disk | None, recorder: Recorder, migrate: Callable[[Any], None] = lambda _: None
) -> AsyncIterator[Store]:
    """Loads the store, which takes writes only while its `run` method runs.

    `migrate` may edit each stored object as it is read. The disk gets the result with that object's next write.
    """
    if disk is None:
        yield Store(kinds, None, None, recorder)
        return
    with Worker("disk") as worker:
        try:
            store = Store(kinds, await worker.call(lambda: _load(disk, kinds, migrate)), (disk, worker), recorder)
            try:
                yield store
            finally:
                await store.check_disk_once_more()
        finally:
            await asyncio.wait([worker.call(disk.close)], timeout=_CLOSE_SECONDS)


def _load(disk: Disk, kinds: Sequence[Kind], migrate: Callable[[Any], None]) -> Contents | None:
    contents = disk.load()
    if contents is None:
        return None
    messages = {kind.resource: kind.message for kind in kinds}
    rows = []
    for row in contents.rows:
        # The objects of a kind that is not served now stay on disk for when it is.
        if row.resource not in messages:
            rows.append(row)
            continue
        obj = _decoded(messages[row.resource], row)
        if obj is None:
            disk.set_aside(f"{row.resource} {row.key.name!r} cannot be decoded")
            return None
        migrate(obj)
        rows.append(row._replace(data=obj.SerializeToString(deterministic=True)))
    return contents._replace(rows=rows)


def _decoded(message: Any, row: Row) -> Any:
    """Returns None if the row is damaged."""
    try:
        obj = message.FromString(row.data)
    except DecodeError:
        return None
    return obj if obj.metadata.name == row.key.name else None
