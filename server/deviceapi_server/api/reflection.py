"""gRPC's reflection service, over whichever kinds are served at the moment."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from grpc_reflection.v1alpha import reflection

from deviceapi.runtime import POOL
from deviceapi_server.api.catalog import Catalog


class _Pools:
    """This acts as one descriptor pool, and tries each in turn, since a kind from a descriptor file has its own."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def look_up(*arguments: object) -> Any:
            for pool in {kind.pool for kind in self._catalog.kinds.values()} - {POOL}:
                with contextlib.suppress(KeyError):
                    return getattr(pool, method)(*arguments)
            return getattr(POOL, method)(*arguments)

        return look_up


class Reflection(reflection.aio.ReflectionServicer):
    """gRPC's servicer fixes its services and its pool when it is built. This one follows the catalog."""

    def __init__(self, catalog: Catalog, other_services: Sequence[str]) -> None:
        self._catalog = catalog
        self._other_services = other_services
        self._pool = _Pools(catalog)

    @property
    def _service_names(self) -> list[str]:
        return sorted([*self._other_services, *(kind.service for kind in self._catalog.kinds.values())])
