"""Makes a cache of the cluster's objects into a source for the agent's controllers."""

from collections.abc import Callable
from typing import Self

from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.reflector import JsonReflector, WatchEvent
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi_agent._sources.error_log import BACKOFF_SECONDS, ClusterErrorLog
from deviceapi_client import InformerStatistics


class ReflectorSource(JsonReflector):
    """A reflector that reports its errors to the agent's log, and is a `Source` of the names of changed objects."""

    def __init__(self, cluster: Cluster, path: str, field_selector: str, error_log: ClusterErrorLog) -> None:
        super().__init__(cluster, path, field_selector, Backoff(*BACKOFF_SECONDS))
        self._plural = path.rpartition("/")[2]
        self._activity = f"watch {self._plural}"
        self._error_log = error_log
        self._handlers: list[Callable[[str], object]] = []
        self.on_change = self._call_handlers
        self.on_error = lambda error: error_log.report_failure(self._activity, error)

    def add_event_handler(self, *, on_add: Callable[[str], object], on_update: object, on_delete: object) -> Self:
        """Calls `on_add` with the object's name for every kind of change, since the controllers need no more."""
        self._handlers.append(on_add)
        for name in self.objects:
            on_add(name)
        return self

    def remove(self) -> None:
        """Removes every handler, since the agent's controllers all stop together."""
        self._handlers.clear()

    def forget_errors(self) -> None:
        """Call it once the reflector has stopped for good, so that its last error does not fail the agent's check."""
        self._error_log.report_success(self._activity)

    def statistics(self) -> InformerStatistics:
        return InformerStatistics(
            kind=self._plural,
            field_selector=self._query["fieldSelector"],
            connected=self.connected,
            problem=self.problem,
            resource_version=self.version,
            objects=len(self.objects),
            lists=self.lists,
        )

    def _apply(self, event: WatchEvent[Document]) -> None:
        self._error_log.report_success(self._activity)
        super()._apply(event)

    def _call_handlers(self, name: str) -> None:
        for handler in self._handlers:
            handler(name)
