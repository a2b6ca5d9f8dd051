"""A clientset and informers that a module builds once, and that may then run many times, on any test's server."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from types import TracebackType
from typing import NamedTuple

from deviceapi.clock import Clock, Timer
from deviceapi_client._clientset import Clientset
from deviceapi_client._factory import InformerFactory
from deviceapi_client._transport.grpc_transport import Transport


class StandIn(NamedTuple):
    """An open fake server or fake cluster, which a manager connects to in place of the real one."""

    target: str
    """It is empty for a fake that has no socket."""
    clock: Clock
    clientsets: list[Clientset]
    """The clientsets that the fake's `settle` waits for."""


class StandIns(list[StandIn]):
    """The fakes of one sort that are open in this process. They add and remove themselves."""

    def __init__(self, sort: str) -> None:
        super().__init__()
        self._sort = sort
        self._chosen: str | None = None

    @contextlib.contextmanager
    def choosing(self, target: str) -> Iterator[None]:
        """Inside the block, a manager with no target of its own finds this fake."""
        before = self._chosen
        self._chosen = target
        try:
            yield
        finally:
            self._chosen = before

    def find(self, target: str | None) -> StandIn | None:
        """Returns the fake with that target, or else the chosen or the only one. It never guesses."""
        wanted = self._chosen if target is None else target
        found = [fake for fake in self if wanted in (None, fake.target)]
        if wanted != target and not found:
            raise RuntimeError(f"the fake {self._sort} that as_default() chose is no longer open")
        if len(found) > 1:
            raise RuntimeError(
                f"{len(found)} fake {self._sort}s are open, and the manager could run on any; "
                f"choose one by starting it inside 'with {self._sort}.as_default():'"
            )
        return found[0] if found else None


stand_ins = StandIns("server")
cluster_stand_ins = StandIns("cluster")
"""The target of each is its kubeconfig."""


class _SwitchableClock(Clock):
    """A clock that delegates to another, which can be replaced.

    Controllers keep the clock that they were built with.
    """

    def __init__(self) -> None:
        self.source = Clock()

    def now(self) -> datetime:
        return self.source.now()

    def monotonic(self) -> float:
        return self.source.monotonic()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        return self.source.call_later(delay, callback)


class ReusableClientset(Clientset):
    """A clientset that connects to an open fake and uses its clock, if there is one, each time that it is entered."""

    def __init__(self, target: str | os.PathLike[str] | None, user_agent: str, *, cluster: bool) -> None:
        self._switchable_clock = _SwitchableClock()
        super().__init__(target, user_agent=user_agent, clock=self._switchable_clock)
        self._own_target = self._target
        self.is_on_a_fake = False
        if cluster:
            self._use_cluster(None, None)

    async def _connect(self) -> Transport:
        found = (cluster_stand_ins if self._cluster else stand_ins).find(self._own_target)
        if self._cluster:
            self._use_cluster(found.target if found else None, None)
        if found and not found.target:
            raise RuntimeError("a manager cannot run on a FakeClientset, which has no socket; use a FakeServer")
        self._target = found.target if found else self._own_target
        self._switchable_clock.source = found.clock if found else Clock()
        self.is_on_a_fake = found is not None
        if found and self not in found.clientsets:
            found.clientsets.append(self)
        return await super()._connect()


class ReusableInformers(InformerFactory):
    """An informer factory that can run again. Informers, handlers and indexers that a run adds end with that run."""

    async def __aenter__(self) -> "ReusableInformers":
        self._before = dict(self._informers)
        return await super().__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await super().__aexit__(kind, error, traceback)
        finally:
            self._informers = self._before
            for informer in self._informers.values():
                informer.rewind()
