"""Turns the GPU Operator's ClusterPolicy into a DaemonSet. This package needs the `kubernetes` extra."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deviceapi_deploy._transform import transform_device_plugin

__all__ = ["transform_device_plugin"]


def __getattr__(name: str) -> object:
    # Import lazily: the image starts the server through this package, and importing `kubernetes` takes a second.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from deviceapi_deploy._transform import transform_device_plugin
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs an extra: pip install 'node-device-api[kubernetes]'") from error
    return transform_device_plugin
