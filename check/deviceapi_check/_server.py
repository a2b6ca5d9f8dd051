"""The real server in a child process, with its sockets, database and CDI specs in a scratch folder."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from deviceapi.conditions import find_condition
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_check import _programs
from deviceapi_check._programs import Finished, ProgramFailed
from deviceapi_client import Clientset, InformerFactory
from deviceapi_fake import FakeKubelet
from deviceapi_server.config.settings import OPTIONS, Settings

_POLL_SECONDS = 0.01
_STOP_SECONDS = 5.0


@dataclass(frozen=True)
class ScratchServer:
    """A running server, with the informers and the fake kubelet through which the checks see it."""

    settings: Settings
    scratch: Path
    timeout: float
    """How many seconds any one step may take."""
    process: subprocess.Popen[bytes]
    clientset: Clientset
    informers: InformerFactory
    kubelet: FakeKubelet

    @property
    def gpus(self) -> list[Gpu]:
        """The GPUs in the informer's cache, by index."""
        return sorted(self.informers.device_v1alpha1.gpus.lister.list(), key=lambda gpu: gpu.status.hardware.index)

    @property
    def node(self) -> GpuNode:
        return next(iter(self.informers.device_v1alpha1.gpu_nodes.lister.list()), GpuNode())

    def problem(self, condition: str) -> str | None:
        """What one of the server's own checks has found: empty if it passes, and None if it is not made."""
        found = find_condition(self.node, f"device.nvidia.com/{condition}")
        return found.message if found else None

    def has_discovered(self) -> bool:
        return self.problem("DriverReady") == "" and len(self.gpus) == self.node.status.gpu_count.served

    async def wait_until(self, condition: Callable[[], object]) -> bool:
        """Returns whether the condition became true in time. Raises ProgramFailed if the server ends first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.timeout):
                while not condition():
                    self.check_running()
                    await asyncio.sleep(_POLL_SECONDS)
        return bool(condition())

    def check_running(self) -> None:
        if self.process.poll() is not None:
            last_line = "".join(server_log(self.scratch)[-1:])
            if last_line.startswith("device-apiserver: "):
                # The server's advice to wait for the driver is of no use to someone who ran this command.
                raise ProgramFailed(last_line.removeprefix("device-apiserver: ").partition(". To wait for")[0])
            raise ProgramFailed(f"it {Finished(self.process.returncode, '', last_line).describe()}")


def server_log(scratch: Path) -> list[str]:
    path = scratch / "server.log"
    return path.read_text(errors="replace").splitlines() if path.exists() else []


@contextlib.asynccontextmanager
async def scratch_server(settings: Settings, scratch: Path, timeout: float) -> AsyncIterator[ScratchServer]:
    """Takes from `settings` only where the driver and the kernel's log are. Raises ProgramFailed."""
    kubelet_socket = scratch / "plugins/kubelet.sock"
    flags = [
        f"--bind-address=unix://{scratch}/api.sock",
        f"--datastore-endpoint=sqlite://{scratch}/state.db",
        f"--kubelet-socket={kubelet_socket}",
        f"--cdi-root={scratch}/cdi",
        "--device-list-strategy=cdi-cri",
        "--mig-strategy=mixed",
        "--gds-enabled",
        "--gdrcopy-enabled",
        f"--driver-root={settings.driver_root}",
        f"--dev-root={settings.dev_root or ''}",
        f"--container-driver-root={settings.container_driver_root}",
        f"--host-root={settings.host_root or ''}",
        f"--nvidia-cdi-hook-path={settings.cdi_hook_path}",
        f"--kernel-log={settings.kernel_log}",
    ]
    async with contextlib.AsyncExitStack() as stack:
        kubelet = await stack.enter_async_context(FakeKubelet(kubelet_socket))
        process = await stack.enter_async_context(_server_process(flags, scratch))
        clientset = await stack.enter_async_context(
            Clientset(f"unix://{scratch}/api.sock", timeout=timeout, user_agent="device-check")
        )
        informers = InformerFactory(clientset)
        server = ScratchServer(settings, scratch, timeout, process, clientset, informers, kubelet)
        if not await server.wait_until((scratch / "api.sock").exists):
            raise ProgramFailed(f"it has not opened its socket in {timeout:g} s")
        await stack.enter_async_context(informers)
        watched = informers.device_v1alpha1
        if not await server.wait_until(lambda: watched.gpus.has_synced and watched.gpu_nodes.has_synced):
            raise ProgramFailed(f"it has not listed its objects in {timeout:g} s")
        yield server


@contextlib.asynccontextmanager
async def _server_process(flags: list[str], scratch: Path) -> AsyncIterator[subprocess.Popen[bytes]]:
    # In a deployed pod, the server's variables name the node's real sockets, port and config file.
    settings = {variable for option in OPTIONS.values() for variable in option.variables}
    variables = {name: value for name, value in os.environ.items() if name not in settings}
    command = [*_programs.python_module("deviceapi_check._server_process"), *flags]
    with (scratch / "server.log").open("wb") as log:
        process = _programs.start(command, variables, stdin=subprocess.PIPE, stdout=log, stderr=log)
    try:
        yield process
    finally:
        assert process.stdin
        process.stdin.close()
        if not await _programs.ends_within(process, _STOP_SECONDS):
            await _programs.kill(process)
