"""One store for every kind. A write is acknowledged only once it is on disk."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from deviceapi.errors import ApiError, Expired, Unavailable
from deviceapi.keys import ObjectKey
from deviceapi.runtime import Kind
from deviceapi_server.store.disk import Contents, Disk, DiskError, OutcomeUnknown, Row
from deviceapi_server.store.history import Event
from deviceapi_server.store.keeper import DiskKeeper
from deviceapi_server.store.loading import Damage, Upkeep, load
from deviceapi_server.store.table import Table
from deviceapi_server.store.transaction import Change, Transaction
from deviceapi_server.store.unsaved import UnsavedRows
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
    is_observation: bool
    result: asyncio.Future[bytes]


class Store(Part):
    """Every kind's objects, under one rising revision.

    Writes are applied in the order in which they came, and those that arrive during a commit share the next. With no
    disk, a write takes effect at once.

    While the disk fails, writes fail and reads go on. Readers see nothing of a failed write, unless it is an
    observation: what the server has seen is true whether or not it can be stored. That is saved with the next commit.
    """

    def __init__(
        self,
        kinds: Sequence[Kind],
        contents: Contents | None,
        disk: tuple[Disk, Worker] | None,
        recorder: Recorder,
        damage: Damage | None = None,
    ) -> None:
        self.damage = damage
        """What was wrong with the disk's contents at the start, if anything was."""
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
        self._keeper = DiskKeeper(*disk, self._stored_rows) if disk else None
        self._unsaved = UnsavedRows()
        self.follow_up: FollowUp = lambda *_: None
        """It is called with each change as that is staged, and may stage more, which are then committed with it."""
        self._recorder = recorder
        self._waiting: deque[_Write] = deque()
        self._standing_still: Collection[str] = ()
        self._commit_has_ended = asyncio.Event()
        self._commit_has_ended.set()
        self._has_waiting = asyncio.Event()
        self._check_timer = Timer(self._check_now)
        self._must_check = damage is not None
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
        self,
        kind: Kind,
        key: ObjectKey,
        change: Change,
        *,
        limited: bool = True,
        writer: str = "",
        is_observation: bool = False,
    ) -> bytes:
        """Applies `change` atomically. Returns the object, encoded. The server's own writes are not `limited`."""
        if self._closed:
            raise Unavailable("the server is stopping")
        if self._keeper is None:
            return self.write_in_memory(kind, key, change, limited=limited, writer=writer)
        if limited and self.waiting_writes >= MAX_WAITING_WRITES:
            raise Unavailable(f"the limit of {MAX_WAITING_WRITES} writes waiting for the disk is reached; try again")
        result: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Write(kind, key, change, limited, writer, is_observation, result))
        self._has_waiting.set()
        return await result

    def write_in_memory(
        self, kind: Kind, key: ObjectKey, change: Change, *, limited: bool = False, writer: str = ""
    ) -> bytes:
        """As `write`, for a store that has no disk to wait for."""
        assert self._keeper is None
        transaction = Transaction(self._issued)
        unused = asyncio.get_running_loop().create_future()
        data = self._stage_one(transaction, _Write(kind, key, change, limited, writer, False, unused))
        self._publish(transaction)
        return data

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
                    if transaction.events or self._unsaved or (self._must_check and not outcomes):
                        await self._save(self._keeper, transaction)
                except DiskError as error:
                    if isinstance(error, OutcomeUnknown):
                        self._unsaved.undo(transaction)
                    self._show_unsaved([write for write, _, _ in outcomes if write.is_observation])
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

    async def _save(self, keeper: DiskKeeper, transaction: Transaction) -> None:
        self._must_check = False
        revision = transaction.revision if transaction.events else self.revision
        # A commit that fails may still have reached the disk, so its revisions are spent either way.
        self._issued = transaction.revision
        started = time.monotonic()
        await keeper.save(revision, [*self._unsaved, *transaction.rows])
        self._unsaved = UnsavedRows()
        if transaction.events:
            self._recorder.commit(time.monotonic() - started)

    def _show_unsaved(self, observations: Sequence[_Write]) -> None:
        """Stages them afresh, since they may have been staged on top of a client's write that has failed."""
        transaction = Transaction(self._issued)
        for write in observations:
            with contextlib.suppress(ApiError):
                self._stage_one(transaction, write)
        self._unsaved.add(transaction)
        self._publish(transaction)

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


def _failing(error: DiskError) -> Unavailable:
    outcome = "the write was given up" if isinstance(error, OutcomeUnknown) else "nothing was written"
    return Unavailable(f"{outcome}, because the server's disk is failing: {error}")


@contextlib.asynccontextmanager
async def open_store(
    kinds: Sequence[Kind], disk: Disk | None, recorder: Recorder, upkeep: Upkeep
) -> AsyncIterator[Store]:
    """Loads the store, which takes writes only while its `run` method runs."""
    if disk is None:
        yield Store(kinds, None, None, recorder)
        return
    with Worker("disk") as worker:
        try:
            contents, damage = await worker.call(lambda: load(disk, kinds, upkeep))
            store = Store(kinds, contents, (disk, worker), recorder, damage)
            del contents  # This frame lasts as long as the server, and would keep every object's first state.
            try:
                yield store
            finally:
                await store.check_disk_once_more()
        finally:
            await asyncio.wait([worker.call(disk.close)], timeout=_CLOSE_SECONDS)
