"""For testing code that uses the SDK: the real server on a simulated node, a fake kubelet and a fake clock."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deviceapi_fake._clientset import FakeClientset
    from deviceapi_fake._clock import FakeClock
    from deviceapi_fake._cluster import FakeCluster
    from deviceapi_fake._kubelet import Admission, AdmissionError, FakeKubelet
    from deviceapi_fake._pod import FakePod
    from deviceapi_fake._server import FakeServer

__all__ = [
    "Admission",
    "AdmissionError",
    "FakeClientset",
    "FakeClock",
    "FakeCluster",
    "FakeKubelet",
    "FakePod",
    "FakeServer",
]

_MODULES = dict(
    zip(
        __all__,
        ("_kubelet", "_kubelet", "_clientset", "_clock", "_cluster", "_kubelet", "_pod", "_server"),
        strict=True,
    )
)

if not TYPE_CHECKING:
    # Every pytest run imports this package for its plugin, and must not pay for gRPC unless it uses a fake.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
