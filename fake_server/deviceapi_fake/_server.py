"""The real server on a simulated node, with controls for what can go wrong."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from datetime import timedelta
from typing import Self

from deviceapi.errors import ApiError, Unavailable
from deviceapi.internal.runtime.addresses import TARGET_VARIABLE
from deviceapi.internal.runtime.arguments import as_iterable, check_int, check_seconds, check_text, check_type
from deviceapi.internal.runtime.openable import Openable
from deviceapi_client import Clientset, Interceptor
from deviceapi_client._manager.reusable import StandIn, stand_ins
from deviceapi_fake._call_faults import CallFault
from deviceapi_fake._clock import FakeClock, seconds_to_run
from deviceapi_fake._crashes import raise_if_crashed, recorder
from deviceapi_fake._environment import using_variables
from deviceapi_fake._kubelet import FakeKubelet
from deviceapi_fake._plugins import SecondRegister
from deviceapi_fake._profiles import DEFAULT_PROFILE
from deviceapi_fake._settling import unfinished
from deviceapi_fake._simulation import Simulation, as_value_error
from deviceapi_server.config.load import resolve_setting


class FakeServer(Openable):
    """Runs on the test's own event loop inside `async with`, with its sockets in a temporary folder.

    The controls take a GPU's index or UUID. Each changes the simulated node, runs the server's next polls at once,
    and returns when their results are stored. `settle` also waits for informers, controllers and the kubelet.
    If one of those has crashed, `settle` and the end of the block raise `AssertionError`: see `expect_crashes`.

    Args:
        flags: Any of `device-apiserver`'s. Environment variables are not read.
        gpus: How many, if not the profile's own number.
        profile: h100, cube-mesh, a100-mig, l4, or the path of a profile.
        clock: By default a new `FakeClock`.
    """

    def __init__(
        self,
        *flags: str,
        gpus: int | None = None,
        profile: str | os.PathLike[str] = DEFAULT_PROFILE,
        clock: FakeClock | None = None,
    ) -> None:
        for flag in flags:
            check_type("each of flags", flag, str, "a str such as '--gds-enabled'")
        check_type("gpus", gpus, (int, type(None)), "a number of GPUs")
        check_type("profile", profile, (str, os.PathLike), "the name or the path of a profile")
        check_type("clock", clock, (FakeClock, type(None)), "a FakeClock")
        self.clock = clock or FakeClock()
        """The clock of the server, and of its clientsets."""
        self._simulation = Simulation(flags, gpus, profile, self.clock)
        self._node = self._simulation.node

    @property
    def gpus(self) -> list[str]:
        """The GPUs' UUIDs, which are also their object names, in index order."""
        return list(self._node.gpus)

    @property
    def nics(self) -> list[str]:
        """The names of the RDMA devices, such as mlx5_0. Of the built-in profiles, only h100 has any."""
        return list(self._node.network.ports)

    @property
    def target(self) -> str:
        """Where the Device API listens, as a `Clientset` or `NVIDIA_DEVICE_API_TARGET` takes it."""
        return f"unix://{resolve_setting('bind_address', self._simulation.sources())}"

    @property
    def cdi_root(self) -> str:
        """The folder of its CDI specs."""
        return str(resolve_setting("cdi_root", self._simulation.sources()))

    @property
    def driver_is_open(self) -> bool:
        """Whether the server holds the simulated driver open, which would make a real reset fail."""
        return bool(self._node.listeners)

    def clientset(self, *, user_agent: str = "", interceptors: Sequence[Interceptor] = ()) -> Clientset:
        """Returns an unopened clientset, which uses `clock`, and whose informers and controllers `settle` waits for."""
        clientset = Clientset(self.target, user_agent=user_agent, interceptors=interceptors, clock=self.clock)
        self._simulation.clientsets.append(clientset)
        return clientset

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """Inside the block, a `Manager`, a `Clientset` or a child process that is given no target finds this node."""
        with stand_ins.choosing(self.target), using_variables({TARGET_VARIABLE: self.target}):
            yield

    @contextlib.asynccontextmanager
    async def kubelet(self, *, second_register: SecondRegister = "accept") -> AsyncIterator[FakeKubelet]:
        """Runs a `FakeKubelet` for the block, which begins once the kubelet has this server's devices."""
        simulation = self._simulation
        if simulation.cluster_kubelet:
            yield simulation.cluster_kubelet
            return
        socket = simulation.running.settings.kubelet_socket
        if not socket:
            raise ValueError("this server has no device plugin, because its --kubelet-socket is empty")
        async with simulation.new_kubelet(socket, second_register) as kubelet:
            simulation.kubelets.append(kubelet)
            await simulation.until_done(lambda: unfinished(simulation.server, (), [kubelet]), 10)
            await simulation.catch_up()
            yield kubelet

    async def settle(self, timeout: float = 10) -> None:
        """Returns once nothing more would happen unless time passed: after it, assert that something did or did not.

        Raises `DeadlineExceeded`, naming what is still busy, or `AssertionError` if a user's function has crashed.
        """
        check_seconds("timeout", timeout)
        await self._simulation.settle(timeout)

    async def run_for(self, seconds: float | timedelta, *, timeout: float = 10) -> None:
        """Lets that much time pass on `clock`, and settles at every timer on the way, each within `timeout`."""
        check_seconds("timeout", timeout)
        await self._simulation.run_for(seconds_to_run(seconds), timeout)

    # The hardware.

    async def inject_xid(self, gpu: str | int, code: int, *, mig: int | None = None, message: str = "") -> None:
        """Raises an Xid on a GPU, or on its MIG device with that index. `message` ends its line in the kernel's log."""
        check_int("code", code)
        check_type("mig", mig, (int, type(None)), "the index of a MIG device")
        check_text("message", message)
        await self._change(self._node.raise_xid, gpu, code, mig, message)

    async def write_kernel_log(self, line: str) -> None:
        """Writes a line to the simulated kernel log, such as an SXid, which NVML does not report."""
        check_text("line", line)
        await self._change(self._node.write_kernel_log, line)

    async def set_vitals(self, gpu: str | int, **values: object) -> None:
        """Sets fields of a GPU's `Vitals` or `Readings`, as in `remap_failed=True`. None makes a field unreported."""
        await self._change(self._node.set_vitals, gpu, values)

    async def lose_gpu(self, gpu: str | int) -> None:
        """Makes the driver report the GPU as lost, until it is reset."""
        await self._change(self._node.lose, gpu)

    async def fail_probes(self, gpu: str | int) -> None:
        """Makes the driver answer each query about the GPU with an unknown error, until the GPU is reset."""
        await self._change(self._node.fail_queries, gpu)

    async def require_reset(self, gpu: str | int) -> None:
        """Makes the driver ask for a reset of the GPU, so that its probes fail until it is reset."""
        await self._change(self._node.require_recovery, gpu)

    async def reset_gpu(self, gpu: str | int) -> None:
        """Recovers a GPU that is lost or needs a reset, ends its pending remaps, and zeroes its error counts."""
        await self._change(self._node.reset, gpu)

    async def unplug_gpu(self, gpu: str | int) -> None:
        """Makes the driver stop listing the GPU."""
        await self._change(self._node.unplug, gpu)

    async def plug_gpu(self, gpu: str | int) -> None:
        """Brings back an unplugged GPU."""
        await self._change(self._node.plug, gpu)

    async def set_mig_devices(self, gpu: str | int, profiles: Sequence[str]) -> None:
        """Repartitions the GPU, as in `["3g.20gb", "3g.20gb"]`. With no profiles it leaves MIG mode."""
        profiles = list(as_iterable("profiles", profiles, "MIG profiles"))
        for profile in profiles:
            check_text("each of profiles", profile)
        await self._change(self._node.split, gpu, profiles)

    async def set_processes(self, gpu: str | int, pids: Sequence[int]) -> None:
        """Makes the driver list these processes on the GPU. They block a release that is not forced."""
        pids = list(as_iterable("pids", pids, "process ids"))
        for pid in pids:
            check_int("each of pids", pid)
        await self._change(self._node.set_processes, gpu, pids)

    async def reload_driver(self, version: str = "") -> None:
        """Loads the kernel module again, or another version of it. As on a real node, nothing may hold it open."""
        check_text("version", version)
        await self._change(self._node.reload_driver, version)

    async def set_nic(self, nic: str, **values: object) -> None:
        """Sets a port's `state`, `rate_gbps`, `pcie_width` or counters, as in `state="Down"` or `symbol_error=500`."""
        await self._simulation.catch_up()  # A counter's rise shows only against an earlier reading.
        await self._change(self._node.network.set, nic, values)

    async def unplug_nic(self, nic: str) -> None:
        """Makes an RDMA device vanish, as it does when its card falls off the bus."""
        await self._change(self._node.network.unplug, nic)

    async def plug_nic(self, nic: str) -> None:
        """Brings back an unplugged RDMA device."""
        await self._change(self._node.network.plug, nic)

    async def remove_device_node(self, path: str) -> None:
        """Removes a device node, such as /dev/gdrdrv."""
        check_text("path", path)
        if path not in self._node.device_nodes:
            raise ValueError(f"there is no {path}; the nodes are {', '.join(sorted(self._node.device_nodes))}")
        self._node.device_nodes -= {path}
        await self._simulation.catch_up()

    async def add_device_node(self, path: str) -> None:
        """Creates a device node."""
        check_text("path", path)
        self._node.device_nodes |= {path}
        await self._simulation.catch_up()

    async def hang_driver(self) -> None:
        """Blocks the driver's calls until `resume_driver`. Returns once the server has given up waiting for them."""
        await self._change(self._node.hang)

    async def resume_driver(self) -> None:
        """Ends `hang_driver`."""
        await self._change(self._node.resume)

    # The server.

    async def start(self) -> None:
        """Starts the server after `stop`, with what it had stored."""
        await self._simulation.start()

    async def stop(self) -> None:
        """Stops the server. The node and its stored state stay."""
        await self._simulation.stop()

    async def restart(self) -> None:
        """Stops and starts the server, within one boot."""
        await self.stop()
        await self.start()

    async def reboot(self) -> None:
        """Restarts the server under a new boot id, with every GPU that is plugged in healthy."""
        await self.stop()
        self._node.reboot()
        await self.start()

    async def reload(self) -> None:
        """Reads the config file again, as SIGHUP does. An invalid one raises ValueError, and the old one stays."""
        try:
            with as_value_error():
                await self._simulation.running.reloader.reload()
        finally:
            await self._simulation.catch_up()

    def expire_history(self) -> None:
        """Forgets every event so far, so that a watch from an earlier version raises `Expired`."""
        for table in self._simulation.running.store.tables.values():
            table.history.expire(self._simulation.running.store.revision)

    def drop_watches(self) -> None:
        """Ends every open watch with `Unavailable`."""
        self._simulation.running.watches.interrupt()

    def fail_calls(self, verb: str = "*", error: ApiError | None = None, *, times: int = 1) -> None:
        """Makes the next calls of a verb, such as set_condition, raise `error`, or else `Unavailable`."""
        check_type("verb", verb, str, "a str such as 'set_condition'")
        check_type("error", error, (ApiError, type(None)), "an ApiError such as Conflict('stale')")
        check_int("times", times)
        if error:
            recorder.note_injected(error)
        self._simulation.call_faults.active.append(
            CallFault(verb, times, error or Unavailable("the fake server failed this call"))
        )

    @contextlib.contextmanager
    def delaying_calls(self, verb: str = "*") -> Iterator[None]:
        """Holds every call of a verb until the block is left."""
        check_type("verb", verb, str, "a str such as 'set_condition'")
        left = asyncio.Event()
        fault = CallFault(verb, None, until=left)
        self._simulation.call_faults.active.append(fault)
        try:
            yield
        finally:
            self._simulation.call_faults.active.remove(fault)
            left.set()

    @contextlib.contextmanager
    def full_disk(self) -> Iterator[None]:
        """Fails every commit inside the block."""
        disk = self._simulation.disk
        if disk is None:
            raise ValueError("only the simulated disk can be filled, and this server has its own --datastore-endpoint")
        disk.is_full = True
        try:
            yield
        finally:
            disk.is_full = False

    async def __aenter__(self) -> Self:
        await self._simulation.open()
        target = self.target if self._simulation.has_sockets else ""
        stand_ins.append(StandIn(target, self.clock, self._simulation.clientsets))
        recorder.attach(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        error = sys.exception()  # A FakeClientset or a FakeCluster that closes this passes no arguments.
        stand_ins[:] = [other for other in stand_ins if other.clientsets is not self._simulation.clientsets]
        try:
            await self._simulation.close()
        finally:
            recorder.detach(self)
            if error is None or isinstance(error, Exception):
                raise_if_crashed()
            else:  # A crash must neither replace a cancellation or an interrupt, nor be left for the next test.
                recorder.take_crashes()

    async def _change(self, change: Callable[..., None], *arguments: object) -> None:
        change(*arguments)
        await self._simulation.catch_up()
