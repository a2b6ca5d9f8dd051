"""The pytest plugin with the `device_*` fixtures. pytest loads it automatically."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from deviceapi_client import Clientset
    from deviceapi_fake import FakeCluster, FakeKubelet, FakePod, FakeServer

__all__: list[str] = []

# Each of these fixtures makes nodes of its own. The advice says how to reach them without a second fixture.
_NODE_FIXTURES = {
    "device_pod": "use device_pod.server and device_pod.clientset",
    "device_cluster": "use device_cluster.nodes[NAME], with its clientset() and kubelet()",
    "device_server": "",
}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "device_server(*flags, gpus, profile, clock): set up the device_server fixture")
    config.addinivalue_line("markers", "device_pod(requests): what the device_pod fixture's container asks for")
    config.addinivalue_line(
        "markers", "device_cluster(*flags, nodes, gpus, profile): set up the device_cluster fixture"
    )
    # In its strict mode, pytest-asyncio runs only the async fixtures that its own decorator made.
    fixture = getattr(config.pluginmanager.get_plugin("asyncio"), "fixture", pytest.fixture)
    config.pluginmanager.register(_fixtures(fixture), "deviceapi-fixtures")


@pytest.hookimpl(trylast=True)
def pytest_runtest_call() -> None:
    """Fails a test that has passed if something crashed after its last `settle`. A fixture could only be an error."""
    __tracebackhide__ = True
    if crashes := sys.modules.get("deviceapi_fake._crashes"):  # It is loaded only if some test uses a fake.
        crashes.raise_if_crashed()


@pytest.fixture
def device_pod(request: pytest.FixtureRequest) -> Iterator["FakePod"]:
    """For synchronous tests: `this_pod()` finds a container on a fake node of its own. Both markers set it up."""
    from deviceapi_fake import FakePod

    _refuse_unrelated_nodes(request)
    marker = request.node.get_closest_marker("device_pod", pytest.mark.device_pod.mark)
    with FakePod(*marker.args, **marker.kwargs, server=_server_for(request)) as pod:
        yield pod


def _refuse_unrelated_nodes(request: pytest.FixtureRequest) -> None:
    """Fails a test that would inject its faults on one node, and look for them on another."""
    used = [name for name in _NODE_FIXTURES if name in request.fixturenames]
    if len(used) > 1:
        pytest.fail(
            f"{' and '.join(used)} are unrelated nodes, and device_clientset and device_kubelet are on device_server; "
            f"{_NODE_FIXTURES[used[0]]}, or open another FakeServer yourself",
            pytrace=False,
        )


def _server_for(request: pytest.FixtureRequest) -> "FakeServer":
    from deviceapi_fake import FakeServer

    marker = request.node.get_closest_marker("device_server")
    return FakeServer(*marker.args, **marker.kwargs) if marker else FakeServer()


def _fixtures(fixture: Callable[[Any], Any]) -> object:
    class Fixtures:
        @fixture
        async def device_server(self, request: pytest.FixtureRequest) -> AsyncIterator["FakeServer"]:
            """A running FakeServer. `@pytest.mark.device_server(...)` passes it arguments."""
            async with _server_for(request) as server:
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

        @fixture
        async def device_cluster(self, request: pytest.FixtureRequest) -> AsyncIterator["FakeCluster"]:
            """A running FakeCluster. `@pytest.mark.device_cluster(...)` passes it arguments."""
            from deviceapi_fake import FakeCluster

            _refuse_unrelated_nodes(request)
            marker = request.node.get_closest_marker("device_cluster", pytest.mark.device_cluster.mark)
            async with FakeCluster(*marker.args, **marker.kwargs) as cluster:
                yield cluster

    return Fixtures()
