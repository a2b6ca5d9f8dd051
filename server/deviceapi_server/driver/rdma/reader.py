"""Reads RDMA devices on a thread, so that a card whose firmware hangs holds up neither the server nor the others."""

import asyncio
import contextlib
import threading
from collections.abc import Collection, Sequence

from deviceapi_server.driver.rdma.interface import Network, Port
from deviceapi_server.system.worker import Worker

PATIENCE_SECONDS = 2.0


class PortReader:
    """A device that gives no answer keeps its thread, and is not read again until that returns. Use it in `with`."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._worker: Worker | None = None
        self._stack = contextlib.ExitStack()
        self._stuck: dict[str, asyncio.Future[None]] = {}

    def __enter__(self) -> "PortReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._end_thread()

    async def read(self, devices: Sequence[str], counted: Collection[str]) -> dict[str, list[Port]]:
        """Returns the ports of each device that answers."""
        self._stuck = {device: reading for device, reading in self._stuck.items() if not reading.done()}
        found: dict[str, list[Port]] = {}
        while left := [device for device in devices if device not in found and device not in self._stuck]:
            found |= await self._read_until_one_sticks(left, counted)
        return found

    async def _read_until_one_sticks(self, devices: Sequence[str], counted: Collection[str]) -> dict[str, list[Port]]:
        answers: list[list[Port]] = []
        is_abandoned = threading.Event()

        def read() -> None:
            for device in devices:
                if not is_abandoned.is_set():
                    answers.append(self._network.ports_of(device, counted))

        self._worker = self._worker or self._stack.enter_context(Worker("nics"))
        reading = self._worker.call(read)
        answered = -1
        while not reading.done() and answered < len(answers):
            answered = len(answers)
            await asyncio.wait([reading], timeout=PATIENCE_SECONDS)
        if reading.done():
            reading.result()
        elif answered < len(devices):
            is_abandoned.set()
            self._stuck[devices[answered]] = reading
            self._end_thread()
        return dict(zip(devices, answers, strict=False))

    def _end_thread(self) -> None:
        self._stack.close()
        self._worker = None
