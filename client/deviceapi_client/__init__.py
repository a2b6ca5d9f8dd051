"""The asyncio SDK. A `Clientset` calls the server, an `InformerFactory` caches it, and a `Controller` acts on that."""

from deviceapi.keys import ObjectKey
from deviceapi_client._clientset import Clientset
from deviceapi_client._controller import Controller, Result, TerminalError
from deviceapi_client._factory import InformerFactory
from deviceapi_client._generated.device_v1alpha1 import (
    AuxiliaryDeviceClient,
    AuxiliaryDeviceInformer,
    AuxiliaryDeviceLister,
    GpuClient,
    GpuInformer,
    GpuLister,
)
from deviceapi_client._handlers import Registration
from deviceapi_client._informer import Informer
from deviceapi_client._interceptors import Call, Interceptor
from deviceapi_client._lister import Lister
from deviceapi_client._queue import WorkQueue
from deviceapi_client._rate_limiter import RateLimiter
from deviceapi_client._release import ReleasedGpu
from deviceapi_client._resource import ResourceClient
from deviceapi_client._retry import retry_on_conflict
from deviceapi_client._watch import EventType, Watch, WatchEvent

__all__ = [
    "AuxiliaryDeviceClient",
    "AuxiliaryDeviceInformer",
    "AuxiliaryDeviceLister",
    "Call",
    "Clientset",
    "Controller",
    "EventType",
    "GpuClient",
    "GpuInformer",
    "GpuLister",
    "Informer",
    "InformerFactory",
    "Interceptor",
    "Lister",
    "ObjectKey",
    "RateLimiter",
    "Registration",
    "ReleasedGpu",
    "ResourceClient",
    "Result",
    "TerminalError",
    "Watch",
    "WatchEvent",
    "WorkQueue",
    "retry_on_conflict",
]
