"""Adds and removes a finalizer of an object of one of Kubernetes' own kinds."""

from typing import Generic, TypeVar

from deviceapi.errors import NotFound
from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.keys import ObjectKey
from deviceapi_client._kubernetes.kinds import KubernetesKind
from deviceapi_client._kubernetes.models import build_model
from deviceapi_client._transport.connection import Connected

T = TypeVar("T")


class KubernetesFinalizers(Connected, Generic[T]):
    """Has the two methods of a Device API client that a reconciler with a finalizer calls."""

    def __init__(self, clientset: Connected, model: type[T]) -> None:
        super().__init__(clientset)
        self._model = model
        self._kind = KubernetesKind.of(model)

    async def add_finalizer(self, key: ObjectKey, finalizer: str, /, *, resource_version: str) -> T:
        cluster = await self._connection.cluster()
        path = self._kind.path(key.namespace, key.name)
        finalizers = (await cluster.get(path))["metadata"].get("finalizers", [])
        changes = {"resourceVersion": resource_version, "finalizers": [*finalizers, finalizer]}
        return build_model(self._model, await cluster.patch(path, {"metadata": changes}))

    async def remove_finalizer(self, key: ObjectKey, finalizer: str, /, *, uid: str) -> T:
        cluster = await self._connection.cluster()
        path = self._kind.path(key.namespace, key.name)

        async def attempt() -> T:
            metadata = (await cluster.get(path))["metadata"]
            if metadata["uid"] != uid:
                raise NotFound(f"another {self._kind.name} has taken the name {key}")
            others = [each for each in metadata.get("finalizers", []) if each != finalizer]
            changes = {"resourceVersion": metadata["resourceVersion"], "finalizers": others}
            return build_model(self._model, await cluster.patch(path, {"metadata": changes}))

        return await retry_on_conflict(attempt)
