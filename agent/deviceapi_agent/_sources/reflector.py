"""The agent's own objects in the cluster, as sources for its controllers."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

from deviceapi.errors import ApiError
from deviceapi.internal.cluster import reflector
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.v1alpha1 import ObjectMeta
from deviceapi_agent._sources.error_log import PAUSES, ClusterErrorLog
from deviceapi_client import InformerStatistics


class JsonReflector(reflector.JsonReflector):
    def __init__(self, cluster: Cluster, path: str, field_selector: str, error_log: ClusterErrorLog) -> None:
        super().__init__(cluster, path, field_selector, Backoff(*PAUSES))
        self._name = path.rpartition("/")[2]
        self._error_log = error_log
        self._handlers: list[Callable[[Any], object]] = []
        self.on_change = self._tell

    def _failed(self, error: ApiError) -> None:
        self._error_log.note(f"watch {self._name}", error)

    def _works(self) -> None:
        self._error_log.end(f"watch {self._name}")

    def _tell(self, name: str) -> None:
        for handler in self._handlers:
            handler(SimpleNamespace(metadata=ObjectMeta(name=name)))

    def add_event_handler(self, *, on_add: Callable[[Any], object], on_update: object, on_delete: object) -> Self:
        """A controller only wants to know which name has changed, so every change is told as an addition."""
        self._handlers.append(on_add)
        for name in self.objects:
            on_add(SimpleNamespace(metadata=ObjectMeta(name=name)))
        return self

    def remove(self) -> None:
        """Its controllers all stop together."""
        self._handlers.clear()

    def statistics(self) -> InformerStatistics:
        return InformerStatistics(
            kind=self._name,
            field_selector=self._query["fieldSelector"],
            connected=self.connected,
            problem=self.problem,
            resource_version=self.version,
            objects=len(self.objects),
            lists=self.lists,
        )
