"""For testing code that uses the SDK: the real server on a simulated node, a fake kubelet and a fake clock."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deviceapi_fake._clientset import FakeClientset
    from deviceapi_fake._clock import FakeClock
    from deviceapi_fake._cluster import FakeCluster
    from deviceapi_fake._crashes import expect_crashes
    from deviceapi_fake._isolation import allow_cluster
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
    "allow_cluster",
    "expect_crashes",
]
_MODULES = {
    "Admission": "_kubelet",
    "AdmissionError": "_kubelet",
    "FakeClientset": "_clientset",
    "FakeClock": "_clock",
    "FakeCluster": "_cluster",
    "FakeKubelet": "_kubelet",
    "FakePod": "_pod",
    "FakeServer": "_server",
    "allow_cluster": "_isolation",
    "expect_crashes": "_crashes",
}

if not TYPE_CHECKING:
    # Import lazily: every pytest run loads this package for its plugin, and should load gRPC only if it uses a fake.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
