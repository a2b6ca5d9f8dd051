"""The fixtures `device_server`, `device_clientset` and `device_kubelet`. pytest loads this by itself."""

from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from deviceapi_client import Clientset
    from deviceapi_fake import FakeKubelet, FakeServer

__all__: list[str] = []


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "device_server(*flags, gpus, profile, clock): set up the device_server fixture")
    # In its strict mode, pytest-asyncio runs only the async fixtures that its own decorator made.
    fixture = getattr(config.pluginmanager.get_plugin("asyncio"), "fixture", pytest.fixture)
    config.pluginmanager.register(_fixtures(fixture), "deviceapi-fixtures")


def _fixtures(fixture: Callable[[Any], Any]) -> object:
    class Fixtures:
        @fixture
        async def device_server(self, request: pytest.FixtureRequest) -> AsyncIterator["FakeServer"]:
            """A running FakeServer. `@pytest.mark.device_server(...)` passes it arguments."""
            from deviceapi_fake import FakeServer

            marker = request.node.get_closest_marker("device_server")
            async with FakeServer(*marker.args, **marker.kwargs) if marker else FakeServer() as server:
                yield server

        @fixture
        async def device_clientset(self, device_server: "FakeServer") -> AsyncIterator["Clientset"]:
            """An open Clientset on device_server."""
            async with device_server.clientset() as clientset:
                yield clientset

        @fixture
        async def device_kubelet(self, device_server: "FakeServer") -> AsyncIterator["FakeKubelet"]:
            """A running FakeKubelet, which already has device_server's devices."""
            async with device_server.kubelet() as kubelet:
                yield kubelet

    return Fixtures()
