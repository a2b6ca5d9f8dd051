"""Turns a True condition Unknown once its writer has stopped renewing it."""

import functools
import logging
from collections.abc import Sequence
from datetime import UTC
from typing import Any, NamedTuple

from deviceapi.clock import Clock
from deviceapi.errors import NotFound, Unavailable
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import Condition
from deviceapi_server.api.binding import Binding
from deviceapi_server.api.objects import Objects
from deviceapi_server.api.pacer import Pacer
from deviceapi_server.store.history import Event
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Timer, Trigger

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class _Deadline(NamedTuple):
    """This is one condition's type and expiry time. A renewal makes a different one."""

    type: str
    nanoseconds: int

    @classmethod
    def of(cls, condition: Condition) -> "_Deadline":
        return cls(condition.type, condition.expire_time.ToNanoseconds())


class Expiry(Part):
    """This task expires the conditions of one kind.

    An expiry time becomes a monotonic timer when it is first seen, so setting the system's clock does not affect it.
    """

    def __init__(self, binding: Binding[Any], store: Store, clock: Clock) -> None:
        self._binding = binding
        self._objects = Objects(binding.kind, store, clock, observes=True)
        self._clock = clock
        self.trigger = Trigger(clock)
        self._timers: dict[ObjectKey, dict[_Deadline, Timer]] = {}
        self._expired: dict[ObjectKey, set[_Deadline]] = {}
        self.refusals: dict[ObjectKey, str] = {}
        """Why each object's conditions could not expire. They are tried again when it changes."""
        self._objects.subscribe(self._follow)

    def stop_following(self) -> None:
        self._objects.unsubscribe(self._follow)

    async def run(self) -> None:
        try:
            async for key in Pacer().paced(list(self._objects.keys())):
                self._set_timers(key, self._objects.find(key))
            while True:
                await self.trigger.wait(_RETRY_SECONDS if self._expired else None)
                for key in list(self._expired):
                    await self._write_expiry(key)
        finally:
            for key in list(self._timers):
                self._set_timers(key, None)

    def _follow(self, event: Event) -> None:
        if self.refusals.pop(event.key, None):
            self._set_timers(event.key, None)  # They have fired, so new ones must take their place.
        self._set_timers(event.key, None if event.deleted else self._objects.kind.message.FromString(event.data))

    def _set_timers(self, key: ObjectKey, obj: Any | None) -> None:
        earlier = self._timers.pop(key, {})
        timers = {}
        for condition in obj.status.conditions if obj else ():
            if condition.status == "True" and condition.HasField("expire_time"):
                deadline = _Deadline.of(condition)
                timers[deadline] = earlier.pop(deadline) if deadline in earlier else self._start_timer(key, condition)
        for timer in earlier.values():
            timer.cancel()
        if timers:
            self._timers[key] = timers

    def _start_timer(self, key: ObjectKey, condition: Condition) -> Timer:
        timer = Timer(functools.partial(self._note_expired, key, _Deadline.of(condition)), self._clock)
        timer.start(max((condition.expire_time.ToDatetime(UTC) - self._clock.now()).total_seconds(), 0))
        return timer

    def _note_expired(self, key: ObjectKey, deadline: _Deadline) -> None:
        self._expired.setdefault(key, set()).add(deadline)
        self.trigger.fire()

    async def _write_expiry(self, key: ObjectKey) -> None:
        deadlines = self._expired.pop(key)
        admit = functools.partial(self._binding.admit_update, blind=False)
        try:
            await self._objects.modify(
                key, lambda obj: _expire(obj.status.conditions, deadlines), "", admit, limited=False
            )
        except Unavailable:
            self._expired.setdefault(key, set()).update(deadlines)
        except NotFound:
            pass
        except Exception as error:  # A user's binding may raise anything.
            self.refusals[key] = f"the conditions of {self._objects.kind.name} '{key}' cannot expire: {error}"
            log.error("The conditions of %s %s cannot expire: %s", self._objects.kind.name, key, error)


def _expire(conditions: Sequence[Condition], deadlines: set[_Deadline]) -> None:
    """Turns the conditions Unknown, except any that was renewed meanwhile and so has another deadline."""
    for condition in conditions:
        if condition.status == "True" and _Deadline.of(condition) in deadlines:
            condition.message = f"{condition.writer or 'its writer'} did not renew it"
            condition.status = "Unknown"
            condition.reason = "Expired"
