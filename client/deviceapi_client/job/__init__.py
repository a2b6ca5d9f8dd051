"""Tells a training script or a notebook which GPUs it has, and whether they are healthy.

Nothing here is async, and nothing loads gRPC's core, so the process may fork.
"""

from deviceapi_client.job._cuda_order import UnknownOrder
from deviceapi_client.job._devices import Device, NoDevices
from deviceapi_client.job._exit import HARDWARE_EXIT_CODE
from deviceapi_client.job._pod import Pod, Unhealthy, this_pod
from deviceapi_client.job._problems import Problem
from deviceapi_client.job._watcher import Watcher

__all__ = [
    "HARDWARE_EXIT_CODE",
    "Device",
    "NoDevices",
    "Pod",
    "Problem",
    "Unhealthy",
    "UnknownOrder",
    "Watcher",
    "this_pod",
]
