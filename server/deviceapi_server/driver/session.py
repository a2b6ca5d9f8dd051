"""A driver on its own two threads, so that the event loop never waits for it."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeVar

from deviceapi_server.driver.interface import Discovery, Driver, DriverError, Probe, Xid
from deviceapi_server.system.worker import Worker, call_on_loop

T = TypeVar("T")

_WAIT_SECONDS = 0.5
_BUSY_SECONDS = 3.0
# The event loop runs all that is ready before it looks at a socket again, so the rest of a burst waits in the driver.
_XIDS_AT_ONCE = 4


class DriverBusy(Exception):
    pass


class Survey(NamedTuple):
    discovery: Discovery | None
    probes: dict[str, Probe]


class DriverSession:
    """Calls are made one at a time, so a hung driver holds two threads and no more."""

    def __init__(
        self, driver: Driver, worker: Worker, on_xid: Callable[[Xid], None], on_trouble: Callable[[], None]
    ) -> None:
        self._driver = driver
        self._worker = worker
        self._on_xid = on_xid
        self._on_trouble = on_trouble
        self._loop = asyncio.get_running_loop()
        self._listener: threading.Thread | None = None
        self._stop = threading.Event()
        self._heard_at = 0.0
        self._count = 0
        self._is_open = False
        self._in_use = threading.Lock()
        self._last_processes: dict[str, list[int] | None] = {}
        self.is_opening_or_closing = False
        """That attaches or detaches every GPU, and takes seconds for each unless it is in persistence mode."""
        self.event_error = ""
        """Why waiting for Xids last failed, if it has not worked since."""

    @property
    def is_listening(self) -> bool:
        return self._listener is not None

    @property
    def deaf_for(self) -> float:
        """For how long the wait for Xids has overstayed or failed."""
        return time.monotonic() - self._heard_at - _WAIT_SECONDS if self._listener else 0.0

    def survey(self, known: Collection[str], *, discover: bool) -> asyncio.Future[Survey]:
        """Probes every GPU. It discovers first if asked to, after opening the driver, or if their number changed."""
        return self._worker.call(lambda: self._survey(known, discover))

    def processes(self, uuid: str) -> asyncio.Future[list[int] | None]:
        """A driver that is closed stays so, and what it said last must do. None if that is nothing."""
        return self._worker.call(
            lambda: self._driver.processes(uuid) if self._is_open else self._last_processes.get(uuid)
        )

    def while_open(self, ask: Callable[[Driver], T]) -> T | None:
        """For a thread of the caller's own. None if the driver is closed; otherwise it is not closed meanwhile."""
        with self._in_use:
            return ask(self._driver) if self._listener else None

    def stop_listening(self) -> None:
        self._stop.set()

    def close(self, noting_processes_of: Collection[str] = ()) -> asyncio.Future[None]:
        """Fails with DriverBusy, and goes on hearing Xids, if a call of `while_open` does not end."""
        return self._worker.call(lambda: self._close(noting_processes_of))

    def _survey(self, known: Collection[str], discover: bool) -> Survey:
        discovery = None
        if self._listener is None:
            with self._opening_or_closing():
                if not self._is_open:
                    self._driver.open()
                    self._is_open = True
                discovery = self._discover()
            self._stop = threading.Event()
            self._heard_at = time.monotonic()
            self._listener = threading.Thread(target=self._listen, args=(self._stop,), name="xids", daemon=True)
            self._listener.start()
        elif discover or self._driver.count() != self._count:
            discovery = self._discover()
        uuids = {*known, *discovery.gpus, *discovery.unreadable} - discovery.display_adapters if discovery else known
        return Survey(discovery, {uuid: self._driver.probe(uuid) for uuid in uuids})

    def _discover(self) -> Discovery:
        discovery = self._driver.discover()
        self._count = discovery.count
        return discovery

    @contextlib.contextmanager
    def _opening_or_closing(self) -> Iterator[None]:
        self.is_opening_or_closing = True
        try:
            yield
        finally:
            self.is_opening_or_closing = False

    def _close(self, noting_processes_of: Collection[str]) -> None:
        if not self._in_use.acquire(timeout=_BUSY_SECONDS):
            raise DriverBusy("the driver cannot be closed while a query of vitals hangs; see the kernel's log")
        self._stop.set()
        was_open = self._is_open
        self._is_open = False
        listener = self._listener
        self._listener = None
        self._in_use.release()
        if was_open:
            self._last_processes = {uuid: self._driver.processes(uuid) for uuid in noting_processes_of}
            with self._opening_or_closing():
                self._driver.close()
        if listener:
            listener.join()

    def _listen(self, stop: threading.Event) -> None:
        room = threading.Semaphore(_XIDS_AT_ONCE)

        def pass_on(xid: Xid) -> None:
            room.release()
            self._on_xid(xid)

        while not stop.is_set():
            try:
                xid = self._driver.wait_for_xid(_WAIT_SECONDS)
            except DriverError as error:
                # The error does not say which GPU is at fault, and a probe will. It may also repeat for ever.
                if not self.event_error:
                    call_on_loop(self._loop, self._on_trouble)
                self.event_error = str(error)
                stop.wait(0.05)
                continue
            self._heard_at = time.monotonic()
            self.event_error = ""
            if xid:
                call_on_loop(self._loop, pass_on, xid)
                room.acquire(timeout=_WAIT_SECONDS)
