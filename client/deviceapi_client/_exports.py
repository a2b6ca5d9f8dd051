"""The package's public names. `__init__` imports this module only when one of them is first used."""

from deviceapi.internal.runtime.backoff import retry_on_conflict
from deviceapi.internal.runtime.openable import close_all
from deviceapi.keys import ObjectKey
from deviceapi_client._clients.release import ReleasedGpu
from deviceapi_client._clients.resource import ResourceClient
from deviceapi_client._clientset import Clientset
from deviceapi_client._controllers.controller import Controller, Result, TerminalError
from deviceapi_client._controllers.queue import WorkQueue
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._controllers.source import Source, Subscription
from deviceapi_client._factory import InformerFactory
from deviceapi_client._generated.device_v1alpha1 import (
    AuxiliaryDeviceClient,
    AuxiliaryDeviceInformer,
    AuxiliaryDeviceLister,
    EventClient,
    EventInformer,
    EventLister,
    GpuClient,
    GpuInformer,
    GpuLister,
    GpuNodeClient,
    GpuNodeInformer,
    GpuNodeLister,
    NicClient,
    NicInformer,
    NicLister,
)
from deviceapi_client._informers.handlers import Registration
from deviceapi_client._informers.informer import Informer
from deviceapi_client._informers.lister import Lister
from deviceapi_client._manager.budget import Budget
from deviceapi_client._manager.commands import run_command
from deviceapi_client._manager.manager import Manager
from deviceapi_client._statistics import (
    ClientsetStatistics,
    ControllerStatistics,
    ElectionStatistics,
    InformerStatistics,
    QueueStatistics,
)
from deviceapi_client._transport.interceptors import Call, Interceptor
from deviceapi_client._watches.feeds import EventType
from deviceapi_client._watches.watch import Watch, WatchEvent

__all__ = [
    "AuxiliaryDeviceClient",
    "AuxiliaryDeviceInformer",
    "AuxiliaryDeviceLister",
    "Budget",
    "Call",
    "Clientset",
    "ClientsetStatistics",
    "Controller",
    "ControllerStatistics",
    "ElectionStatistics",
    "EventClient",
    "EventInformer",
    "EventLister",
    "EventType",
    "GpuClient",
    "GpuInformer",
    "GpuLister",
    "GpuNodeClient",
    "GpuNodeInformer",
    "GpuNodeLister",
    "Informer",
    "InformerFactory",
    "InformerStatistics",
    "Interceptor",
    "Lister",
    "Manager",
    "NicClient",
    "NicInformer",
    "NicLister",
    "ObjectKey",
    "QueueStatistics",
    "RateLimiter",
    "Registration",
    "ReleasedGpu",
    "ResourceClient",
    "Result",
    "Source",
    "Subscription",
    "TerminalError",
    "Watch",
    "WatchEvent",
    "WorkQueue",
    "close_all",
    "retry_on_conflict",
    "run_command",
]
