"""The set of kinds that are served, which may change while the server runs."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any

from deviceapi.clock import Clock
from deviceapi.internal.codec.kind_sets import describe_kinds
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.runtime import Kind
from deviceapi_server.api.binding import Binding
from deviceapi_server.api.collector import GarbageCollector
from deviceapi_server.api.expiry import Expiry
from deviceapi_server.api.methods import bind_methods
from deviceapi_server.api.service import Service
from deviceapi_server.api.watches import Watches
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part, failing
from deviceapi_server.system.triggers import Trigger

_MOST_REFUSALS_SHOWN = 3
_REFUSAL_LENGTH = 512


class Catalog(Part):
    """The catalog adds and removes each kind's RPC handlers, and runs its garbage collection and condition expiry."""

    def __init__(self, store: Store, watches: Watches, services: Sequence[Service], clock: Clock) -> None:
        self._store = store
        self._watches = watches
        self._services = services
        self._clock = clock
        self.trigger = Trigger()
        self.collector = GarbageCollector(store, clock)
        self.kinds: dict[str, Kind] = {}
        """This and `expiries` are keyed by `Kind.resource`."""
        self.expiries: dict[str, Expiry] = {}
        self._described: bytes | None = None

    def serve(self, binding: Binding[Any], *, expires_conditions: bool = True) -> None:
        """Starts serving the binding's kind, for which the store must already have a table."""
        kind = binding.kind
        self.kinds[kind.resource] = kind
        for service in self._services:
            service.methods.update(bind_methods([binding], self._store, self._watches, service.quota, self._clock))
        if kind.has_conditions and expires_conditions:
            self.expiries[kind.resource] = Expiry(binding, self._store, self._clock)
        self.collector.serve(binding)
        self._changed()

    def withdraw(self, kind: Kind) -> None:
        """Stops serving the kind, and keeps its objects stored. This ends every watch; those of other kinds resume."""
        del self.kinds[kind.resource]
        for service in self._services:
            for rpc in kind.rpcs.values():
                del service.methods[rpc.path]
        if expiry := self.expiries.pop(kind.resource, None):
            expiry.stop_following()
        self.collector.withdraw(kind.resource)
        self._watches.interrupt()
        self._changed()

    def problems(self) -> dict[str, str]:
        refusals = itertools.chain(
            self.collector.refusals.values(), *(each.refusals.values() for each in self.expiries.values())
        )
        return failing({"objects": (why[:_REFUSAL_LENGTH] for why in itertools.islice(refusals, _MOST_REFUSALS_SHOWN))})

    def described(self) -> bytes:
        """Returns the descriptors of users' kinds, as an encoded KindSets message."""
        if self._described is None:
            self._described = describe_kinds(self.kinds.values()).SerializeToString()
        return self._described

    async def run(self) -> None:
        running: dict[Expiry, asyncio.Task[None]] = {}
        async with TaskScope() as tasks:
            tasks.spawn(self.collector.run(), "GarbageCollector")
            while True:
                for expiry in running.keys() - self.expiries.values():
                    running.pop(expiry).cancel()
                for expiry in self.expiries.values() - running.keys():
                    running[expiry] = tasks.spawn(expiry.run(), "Expiry")
                await self.trigger.wait()

    def _changed(self) -> None:
        self._described = None
        self.trigger.fire()
