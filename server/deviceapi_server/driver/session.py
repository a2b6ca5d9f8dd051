"""Calls the driver from two background threads, so that the event loop never blocks on it."""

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
# The event loop runs every ready callback before it polls sockets again, so a burst of Xids must wait in the driver.
_MAX_QUEUED_XIDS = 4


class DriverBusy(Exception):
    """The driver cannot be closed, because a call on another thread is stuck in it."""


class Survey(NamedTuple):
    """One round of probes by UUID, and the discovery that preceded it, if there was one."""

    discovery: Discovery | None
    probes: dict[str, Probe]


class DriverSession:
    """Opens, probes and closes the driver on a worker thread, and listens for Xids on a second thread.

    Calls run one at a time, so a hung driver ties up at most these two threads.
    """

    def __init__(
        self, driver: Driver, worker: Worker, on_xid: Callable[[Xid], None], on_event_error: Callable[[], None]
    ) -> None:
        self._driver = driver
        self._worker = worker
        self._on_xid = on_xid
        self._on_event_error = on_event_error
        self._loop = asyncio.get_running_loop()
        self._listener: threading.Thread | None = None
        self._stop = threading.Event()
        self._last_wait_ended_at = 0.0
        self._count = 0
        self._is_open = False
        self._in_use = threading.Lock()
        self._last_processes: dict[str, list[int] | None] = {}
        self.is_opening_or_closing = False
        """Opening or closing attaches or detaches every GPU, which takes seconds each without persistence mode."""
        self.event_error = ""
        """The error from the last wait for Xids, or an empty string if it succeeded."""

    @property
    def is_listening(self) -> bool:
        return self._listener is not None

    @property
    def xid_wait_overdue_seconds(self) -> float:
        """The seconds for which the wait for Xids has been overdue or failing."""
        return time.monotonic() - self._last_wait_ended_at - _WAIT_SECONDS if self._listener else 0.0

    def survey(self, known: Collection[str], *, discover: bool) -> asyncio.Future[Survey]:
        """Probes every GPU. Discovery runs first on request, after opening the driver, or if the GPU count changed."""
        return self._worker.call(lambda: self._survey(known, discover))

    def processes(self, uuid: str) -> asyncio.Future[list[int] | None]:
        """Lists the PIDs that use a GPU.

        A closed driver is not reopened: the result is then the list from when it closed, or None if none was saved.
        """
        return self._worker.call(
            lambda: self._driver.processes(uuid) if self._is_open else self._last_processes.get(uuid)
        )

    def while_open(self, ask: Callable[[Driver], T]) -> T | None:
        """Calls `ask` on the caller's thread, and keeps the driver open meanwhile. Returns None if it is closed."""
        with self._in_use:
            return ask(self._driver) if self._listener else None

    def stop_listening(self) -> None:
        self._stop.set()

    def close(self, noting_processes_of: Collection[str] = ()) -> asyncio.Future[None]:
        """Closes the driver, first saving the process lists of the given GPUs.

        If a `while_open` call is stuck, this fails with DriverBusy, and Xids are still received.
        """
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
            self._last_wait_ended_at = time.monotonic()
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
        queue_slots = threading.Semaphore(_MAX_QUEUED_XIDS)

        def deliver(xid: Xid) -> None:
            queue_slots.release()
            self._on_xid(xid)

        while not stop.is_set():
            try:
                xid = self._driver.wait_for_xid(_WAIT_SECONDS)
            except DriverError as error:
                # The error names no GPU, so ask for a probe. Ask only once, because the error may repeat for ever.
                if not self.event_error:
                    call_on_loop(self._loop, self._on_event_error)
                self.event_error = str(error)
                stop.wait(0.05)
                continue
            self._last_wait_ended_at = time.monotonic()
            self.event_error = ""
            if xid:
                call_on_loop(self._loop, deliver, xid)
                queue_slots.acquire(timeout=_WAIT_SECONDS)
