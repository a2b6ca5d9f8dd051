"""The machinery behind a `FakeServer`, which starts and stops the real server on a simulated node."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from deviceapi.errors import DeadlineExceeded
from deviceapi.internal.runtime.tasks import stop_task
from deviceapi_client import Clientset
from deviceapi_fake import _settling
from deviceapi_fake._call_faults import CallFaults
from deviceapi_fake._clock import FakeClock, seconds_to_next_timer
from deviceapi_fake._crashes import raise_if_crashed
from deviceapi_fake._isolation import isolated
from deviceapi_fake._kubelet import AttachedKubelet, FakeKubelet
from deviceapi_fake._machine import SimulatedDisk, simulated_machine
from deviceapi_fake._node import SimulatedNode
from deviceapi_fake._plugins import SecondRegister
from deviceapi_fake._profiles import load_profile
from deviceapi_server.app.configuration import ConfigKeeper
from deviceapi_server.app.server import Server
from deviceapi_server.app.startup import running_server
from deviceapi_server.config.flags import build_parser
from deviceapi_server.config.load import Sources, resolve_setting
from deviceapi_server.system.errors import SetupError

if TYPE_CHECKING:
    from deviceapi_fake._cluster_api import ClusterApi

_NODE_NAME = "fake-node"
# A caller's short timeout is meant for its own informers and controllers, and must not cut the server's polls short.
_MIN_CATCH_UP_SECONDS = 10.0
_MIN_STEP_SECONDS = 0.001


class Simulation:
    """Owns the simulated node and disk, which survive restarts, and the task that runs the server.

    If the server crashes, the next wait raises its error.
    """

    def __init__(
        self, flags: Sequence[str], gpus: int | None, profile: str | os.PathLike[str], clock: FakeClock
    ) -> None:
        with as_value_error():
            self._flags = vars(build_parser("FakeServer", "", {}, exits=False).parse_args(flags))
            self.node = SimulatedNode(load_profile(os.fspath(profile), gpus, self._flags["node_name"] or _NODE_NAME))
        self.disk = None if self._flags["datastore"] else SimulatedDisk()
        self.call_faults = CallFaults()
        self.clientsets: list[Clientset] = []
        self.kubelets: list[AttachedKubelet] = []
        self.has_sockets = True
        self.shares_api_by_default = False
        self.cluster: ClusterApi | None = None
        """The fake cluster that --dra uses. A `FakeCluster` sets this to its shared one."""
        self.cluster_kubelet: FakeKubelet | None = None
        """The kubelet that a `FakeCluster` has started for its pods. A node has only one."""
        self._while_open = contextlib.AsyncExitStack()
        self.server: Server | None = None
        self._clock = clock
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def running(self) -> Server:
        if self.server is None:
            raise RuntimeError("the fake server is not running")
        return self.server

    def sources(self) -> Sources:
        if self._folder is None:
            raise RuntimeError("the fake server is not running; use it inside 'async with', or await its open()")
        folder = Path(self._folder.name)
        defaults = {
            "bind_address": f"{folder}/api.sock",
            "kubelet_socket": f"{folder}/plugins/kubelet.sock" if self.has_sockets else "",
            "cdi_root": f"{folder}/cdi",
            "datastore": "memory",
            "share_api_with_pods": str(self.shares_api_by_default).lower(),
            "node_name": _NODE_NAME,
            "kubeconfig": self.cluster.kubeconfig if self.cluster else "",
        }
        return Sources(self._flags, {}, defaults)

    async def open(self) -> None:
        if self._folder:
            raise RuntimeError("the fake server is already open")
        self._folder = tempfile.TemporaryDirectory(prefix="device-api-")
        try:
            self._while_open.enter_context(isolated())
            if resolve_setting("dra", self.sources()):
                await self._prepare_for_dra()
            await self.start()
        except BaseException:
            await self.close()
            raise

    def new_kubelet(self, socket: Path, second_register: SecondRegister) -> AttachedKubelet:
        settings = self.running.settings
        if not settings.dra:
            uid_in_cluster = self.cluster.store.uid_of_pod if self.cluster else lambda *_: ""
            return AttachedKubelet(socket, self.catch_up, second_register, uid_in_cluster)
        if self.cluster is None:
            raise ValueError("a fake kubelet makes no claims in the cluster of a --kubeconfig; leave that flag out")
        from deviceapi_fake._claims import ClaimingKubelet

        return ClaimingKubelet(socket, self.catch_up, settings.registry_folder, self.cluster.store, settings.node)

    async def _prepare_for_dra(self) -> None:
        if self._folder:
            Path(self._folder.name, "plugins_registry").mkdir()  # noqa: ASYNC240
        if self.cluster is None and not self._flags["kubeconfig"]:
            from deviceapi_fake._cluster_api import ClusterApi
            from deviceapi_fake._cluster_store import Key

            self.cluster = ClusterApi(self._clock)
            node = resolve_setting("node_name", self.sources())
            self._while_open.callback(setattr, self, "cluster", None)
            await self._while_open.enter_async_context(self.cluster.serving())
            self.cluster.store.create(Key("nodes", "", node), {"metadata": {"name": node}})

    async def close(self) -> None:
        self.node.resume()
        try:
            await self.stop()
        finally:
            await self._while_open.aclose()
            if self._folder:
                self._folder.cleanup()
            self._folder = None

    async def start(self) -> None:
        if self._task:
            raise RuntimeError("the fake server is already running")
        started = asyncio.Event()
        # The server needs its own task, because a fixture and its test run in different ones.
        task = asyncio.create_task(self._serve(started), name="fake server")
        self._task = task
        task.add_done_callback(lambda _: started.set())
        await started.wait()
        if task.done():
            await self.stop()

    async def stop(self) -> None:
        task = self._task
        self._task = None
        if task:
            await stop_task(task)
            if not task.cancelled():
                with as_value_error():
                    task.result()

    async def catch_up(self, timeout: float | None = None) -> None:
        serving = self._task
        if serving is None:
            return
        if self.server:
            catching_up = asyncio.create_task(self._catch_up(self.server))
            try:
                await asyncio.wait([catching_up, serving], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            finally:
                catching_up.cancel()
            if catching_up.done():
                catching_up.result()
            elif not serving.done():
                raise DeadlineExceeded("nothing settled: the server is still polling its node, or storing the results")
        if serving.done() and serving is self._task:
            await self.stop()  # This re-raises the error that ended the server.

    async def _catch_up(self, server: Server) -> None:
        await _settling.catch_up(server, self.node)
        if server.dra:
            await _settling.catch_up_dra(server, self.cluster, self.kubelets)

    async def settle(self, timeout: float) -> None:
        try:
            await self._settle(timeout)
        except DeadlineExceeded:
            raise_if_crashed()  # A crash is the likelier cause, and says more.
            raise
        raise_if_crashed()

    async def _settle(self, timeout: float) -> None:
        deadline = asyncio.get_running_loop().time() + timeout
        await asyncio.sleep(0)
        await self.catch_up(max(timeout, _MIN_CATCH_UP_SECONDS))
        while True:
            revision = self.server and self.server.store.revision
            left = deadline - asyncio.get_running_loop().time()
            await self.until_done(self._unfinished, left)
            await self.catch_up(max(timeout, _MIN_CATCH_UP_SECONDS))
            if revision == (self.server and self.server.store.revision):
                return
            if left <= 0:
                raise DeadlineExceeded("nothing settled: something keeps writing")

    async def run_for(self, seconds: float, timeout: float) -> None:
        await self.settle(timeout)
        end = self._clock.monotonic() + seconds
        while (left := end - self._clock.monotonic()) > 0:
            # Real time passes too, and may just have fired a timer. A jump would make its work late.
            step = 0 if any(self._unfinished()) else seconds_to_next_timer(self._clock)
            self._clock.advance(min(max(step, _MIN_STEP_SECONDS), left))
            await self.settle(timeout)

    def _unfinished(self) -> Iterator[str]:
        return _settling.unfinished(self.server, self.clientsets, self.kubelets)

    async def until_done(self, unfinished: Callable[[], Iterator[str]], timeout: float) -> None:
        deadline = asyncio.get_running_loop().time() + timeout
        while busy := list(unfinished()):
            if asyncio.get_running_loop().time() > deadline:
                raise DeadlineExceeded(f"nothing settled: {'; '.join(busy)}")
            if self.server:
                self.server.watches.request_bookmarks()
                for endpoint in self.server.plugin.endpoints.values() if self.server.plugin else ():
                    endpoint.trigger.timer.expire()
            await asyncio.sleep(_settling.POLL_SECONDS)

    async def _serve(self, started: asyncio.Event) -> None:
        sources = self.sources()
        last_good = Path(self._folder.name, "last-good-config") if self._folder and self.disk else None
        config = ConfigKeeper(sources, last_good)
        machine = simulated_machine(self.node, config.settings, self.disk)
        running = running_server(
            config, machine, clock=self._clock, before_call=self.call_faults, listen=self.has_sockets
        )
        async with running as self.server:
            try:
                started.set()
                await asyncio.Event().wait()
            finally:
                self.server = None


@contextlib.contextmanager
def as_value_error() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise ValueError(str(error)) from None
