"""The asyncio SDK. A `Manager` runs an agent: a `Clientset` calls the server, an `InformerFactory` caches it, and
`Controller`s act on that."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deviceapi_client._exports import *  # noqa: F403
else:
    # The exports are loaded lazily, so that importing `deviceapi_client.job` does not import gRPC.
    def __getattr__(name: str) -> object:
        if name == "__all__" or not (name.startswith("_") or name == "job"):
            exports = importlib.import_module("deviceapi_client._exports")
            globals().update({each: getattr(exports, each) for each in ("__all__", *exports.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
