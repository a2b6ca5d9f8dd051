"""Maps a source's changes to a controller's keys, through a user's predicates and key function."""

import copy
import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from deviceapi.clock import Clock, Timer
from deviceapi.internal.fleet.summaries import is_mirrored
from deviceapi.internal.runtime.arguments import as_iterable
from deviceapi.internal.runtime.backoff import doubled
from deviceapi.internal.runtime.write_log import DELETED, Version
from deviceapi.keys import ObjectKey, key_of
from deviceapi.objects import Object
from deviceapi.v1alpha1 import Gpu
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._controllers.self_wakes import OTHER_CAUSE
from deviceapi_client._controllers.source import Source, Subscription
from deviceapi_client._failures import report_failure
from deviceapi_client.predicates import Predicate

log = logging.getLogger("deviceapi_client")

T = TypeVar("T")

MAX_FAILED_OBJECTS = 10_000
# With no pause, a key function that always fails would keep the event loop busy.
_LEAST_RETRY_SECONDS = 0.001


class Mapper(Generic[T]):
    """Subscribes to one source, and queues the keys for each change.

    No change is lost to an error in the user's code: a predicate that raises counts as passed, and `keys` is retried
    with back-off until it works.
    """

    def __init__(
        self,
        source: Source[T],
        keys: Callable[[T], Iterable[ObjectKey]],
        predicates: Sequence[Predicate[T]],
        *,
        enqueue: Callable[[ObjectKey, Version], None],
        limiter: RateLimiter,
        clock: Clock,
        name: str,
    ) -> None:
        self.source = source
        self._keys = keys
        self._predicates = predicates
        self._enqueue = enqueue
        self._limiter = limiter
        self._clock = clock
        self._name = name
        # For each object, this has the first and the latest state on which `keys` failed. Those between are skipped.
        self._failed: dict[Hashable, list[T]] = {}
        self._retries = 0
        self._timer: Timer | None = None

    def subscribe(self) -> Subscription:
        return self.source.add_event_handler(
            on_add=lambda new: self._changed(None, new),
            on_update=self._changed,
            on_delete=lambda old: self._changed(old, None),
        )

    def retry_now(self) -> None:
        """Retries the failed objects at once, and resets the back-off."""
        self._retries = 0
        self._retry()

    def stop(self) -> None:
        self._pop_failed()

    def _changed(self, old: T | None, new: T | None) -> None:
        if _is_only_renewed(old, new):
            return
        if all(self._passes(predicate, old, new) for predicate in self._predicates):
            self._map((obj for obj in (old, new) if obj is not None), _version_after(old, new))

    def _passes(self, predicate: Predicate[T], old: T | None, new: T | None) -> bool:
        try:
            return bool(predicate(old, new))
        except Exception as error:
            log.exception("A predicate of %s failed, so the change is acted on", self._name)
            report_failure(f"a predicate of {self._name}", error, is_retried=False)
            return True

    def _map(self, objects: Iterable[T], cause: Version) -> None:
        has_logged = False
        for obj in objects:
            try:
                for key in as_iterable("the result of keys", self._keys(obj), "keys"):
                    self._enqueue(key, cause)
            except Exception as error:
                report_failure(f"the key function of {self._name}, on {_identity(obj)},", error, is_retried=True)
                if not has_logged:  # One retry may cover thousands of objects.
                    log.exception("The key function of %s failed on %s, and will try again", self._name, _identity(obj))
                has_logged = True
                self._remember_failure(obj)
        if not self._failed:
            self._retries = 0
        elif self._timer is None:
            delay = doubled(self._limiter.base_delay, self._retries, self._limiter.max_delay)
            self._timer = self._clock.call_later(max(delay, _LEAST_RETRY_SECONDS), self._retry)

    def _remember_failure(self, obj: T) -> None:
        states = self._failed.setdefault(_identity(obj), [])
        del states[1:]
        states.append(obj)
        if len(self._failed) > MAX_FAILED_OBJECTS:
            oldest = next(iter(self._failed))
            del self._failed[oldest]
            log.error("%s gave up on %s: its key function fails on too many objects", self._name, oldest)

    def _retry(self) -> None:
        self._retries += 1
        self._map(self._pop_failed(), OTHER_CAUSE)

    def _pop_failed(self) -> list[T]:
        if self._timer:
            self._timer.cancel()
        failed = self._failed
        self._failed = {}
        self._timer = None
        return [obj for states in failed.values() for obj in states]


def _version_after(old: Any, new: Any) -> Version:
    """Returns the version that the write which made this change has returned."""
    try:
        if new is None:
            return Version(old.metadata.name, DELETED)
        is_a_resync = old is not None and old.metadata.resource_version == new.metadata.resource_version
        return OTHER_CAUSE if is_a_resync else Version(new.metadata.name, new.metadata.resource_version)
    except AttributeError:  # A source may hold anything.
        return OTHER_CAUSE


def _is_only_renewed(old: Any, new: Any) -> bool:
    """Returns whether the change only renews conditions. A reconcile that renews them would loop if that counted."""
    if not (isinstance(old, Object) and isinstance(new, Object) and new._kind.has_conditions):
        return False
    is_renewed = _renewable_parts(old) != _renewable_parts(new)
    # In a cluster, every request changes a Gpu's version three times: when it is added, answered and removed.
    is_in_a_cluster = isinstance(new, Gpu) and is_mirrored(new)
    is_a_request = is_in_a_cluster and old.metadata.resource_version != new.metadata.resource_version
    return (is_renewed or is_a_request) and _without_renewals(old) == _without_renewals(new)


def _renewable_parts(obj: Any) -> list[object]:
    return [(condition.expire_time, condition.writer) for condition in obj.status.conditions]


def _without_renewals(obj: Any) -> Any:
    bare = copy.deepcopy(obj)
    bare.metadata.resource_version = ""
    if isinstance(bare, Gpu):
        bare.status.requests = []
    for condition in bare.status.conditions:
        condition.expire_time = None
        condition.writer = ""
    return bare


def _identity(obj: object) -> Hashable:
    try:
        return key_of(obj)
    except AttributeError:  # A source may hold anything.
        return f"the {type(obj).__name__} at {id(obj):#x}"
