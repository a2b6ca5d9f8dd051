"""From the GPU Operator's ClusterPolicy to a DaemonSet. It needs the `kubernetes` extra."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deviceapi_deploy._transform import transform_device_plugin

__all__ = ["transform_device_plugin"]


def __getattr__(name: str) -> object:
    # Not at the top: the server's start in the image goes through this package, and `kubernetes` takes a second.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from deviceapi_deploy._transform import transform_device_plugin
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs an extra: pip install 'node-device-api[kubernetes]'") from error
    return transform_device_plugin
