"""From a source's changes to keys, by way of a user's functions, which may fail."""

import copy
import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from deviceapi.clock import Clock, Timer
from deviceapi.internal.fleet.summaries import is_mirrored
from deviceapi.internal.runtime.backoff import doubled
from deviceapi.keys import ObjectKey, key_of
from deviceapi.objects import Object
from deviceapi.v1alpha1 import Gpu
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._controllers.source import Source, Subscription
from deviceapi_client.predicates import Predicate

log = logging.getLogger("deviceapi_client")

T = TypeVar("T")

MAX_FAILED_OBJECTS = 10_000
# With no pause, a key function that always fails would keep the event loop busy.
_LEAST_RETRY_SECONDS = 0.001


class Mapper(Generic[T]):
    """No change is lost to an error: a predicate that raises has passed, and `keys` is tried again until it works."""

    def __init__(
        self,
        source: Source[T],
        keys: Callable[[T], Iterable[ObjectKey]],
        predicates: Sequence[Predicate[T]],
        *,
        enqueue: Callable[[ObjectKey], None],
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
        # Of each object, the first and the latest state that failed. Like a slow handler, it skips those between.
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
        """Ends the back-off, and starts it afresh."""
        self._retries = 0
        self._retry()

    def stop(self) -> None:
        self._take_failed()

    def _changed(self, old: T | None, new: T | None) -> None:
        if _is_only_renewed(old, new):
            return
        if all(self._passes(predicate, old, new) for predicate in self._predicates):
            self._map(obj for obj in (old, new) if obj is not None)

    def _passes(self, predicate: Predicate[T], old: T | None, new: T | None) -> bool:
        try:
            return bool(predicate(old, new))
        except Exception:
            log.exception("A predicate of %s failed, so the change is acted on", self._name)
            return True

    def _map(self, objects: Iterable[T]) -> None:
        has_logged = False
        for obj in objects:
            try:
                for key in self._keys(obj):
                    self._enqueue(key)
            except Exception:
                if not has_logged:  # A retry may be of thousands.
                    log.exception("The key function of %s failed on %s, and will try again", self._name, _identity(obj))
                has_logged = True
                self._keep(obj)
        if not self._failed:
            self._retries = 0
        elif self._timer is None:
            delay = doubled(self._limiter.base_delay, self._retries, self._limiter.max_delay)
            self._timer = self._clock.call_later(max(delay, _LEAST_RETRY_SECONDS), self._retry)

    def _keep(self, obj: T) -> None:
        self._failed.setdefault(_identity(obj), [])[1:] = [obj]
        if len(self._failed) > MAX_FAILED_OBJECTS:
            del self._failed[oldest := next(iter(self._failed))]
            log.error("%s gave up on %s: its key function fails on too many objects", self._name, oldest)

    def _retry(self) -> None:
        self._retries += 1
        self._map(self._take_failed())

    def _take_failed(self) -> list[T]:
        if self._timer:
            self._timer.cancel()
        failed = self._failed
        self._failed = {}
        self._timer = None
        return [obj for states in failed.values() for obj in states]


def _is_only_renewed(old: Any, new: Any) -> bool:
    """Whether conditions were only set again, as they were. Acting on that would make a reconcile that renews loop."""
    if not (isinstance(old, Object) and isinstance(new, Object) and new._kind.has_conditions):
        return False
    before, after = (_renewable_parts(obj) for obj in (old, new))
    # In a cluster, a request that comes, is answered and goes changes a Gpu's version three times, whatever it says.
    is_in_a_cluster = isinstance(new, Gpu) and is_mirrored(new)
    is_a_request = is_in_a_cluster and old.metadata.resource_version != new.metadata.resource_version
    return (before != after or is_a_request) and _without_renewals(old) == _without_renewals(new)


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
