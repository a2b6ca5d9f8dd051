"""The life cycle of a factory's informers, whether they watch the node or the cluster."""

import functools
from typing import Protocol, TypeVar

from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_client._informers.broadcaster import Broadcaster
from deviceapi_client._informers.cache import Change
from deviceapi_client._transport.connection import Connected
from deviceapi_client._transport.own_writes import Write


class _Runnable(Protocol):
    async def run(self) -> None: ...


T = TypeVar("T")


class RestartableInformer(Broadcaster[T], Connected):
    """A factory starts, stops and rewinds it. Each run fills the cache through a new reflector."""

    _reflector: _Runnable
    _resync_period: float | None

    def start(self, tasks: TaskScope) -> None:
        self._start(tasks)
        self._connection.informers.append(self)
        self._spawn(self._reflector.run)
        if self._resync_period:
            self._spawn(functools.partial(self._resync, self._resync_period))

    def stop(self) -> None:
        self._stop()
        self._connection.informers.remove(self)

    def rewind(self) -> None:
        """Resets a stopped informer, so that it can start again, even on another server or cluster."""
        self._rewind()
        self._reflector = self._new_reflector()

    def lacks(self, write: Write) -> bool:
        """Returns whether the cache has yet to reflect the write. Only the node's informers track writes."""
        return False

    def _new_reflector(self) -> _Runnable:
        raise NotImplementedError

    async def _resync(self, period: float) -> None:
        while True:
            await self._connection.clock.sleep(period)
            for key, obj in self._cache.objects.items():
                self._broadcast(Change(key, obj, obj))
