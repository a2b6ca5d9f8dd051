"""A pod on a fake node, for synchronous code."""

import asyncio
import contextlib
import os
import tempfile
import threading
from collections.abc import Awaitable, Iterator, Mapping
from pathlib import Path
from typing import Self, TypeVar

from deviceapi.internal.runtime.addresses import TARGET_VARIABLE
from deviceapi.internal.vocabulary import CONTAINER_ROOT_VARIABLE, DEVICES_VARIABLE, VISIBLE_DEVICES
from deviceapi.v1alpha1 import Condition
from deviceapi_client import Clientset
from deviceapi_fake._container import start_container
from deviceapi_fake._environment import using_variables
from deviceapi_fake._server import FakeServer

T = TypeVar("T")

# As the target, this makes `this_pod()` fail with these words, in child processes too.
_SEVERAL_PODS = "several FakePods are open, so choose one with pod.as_default()"

_open_pods: list["FakePod"] = []
_exported = contextlib.ExitStack()


class FakePod:
    """Inside `with`, `this_pod()` in this process and its children finds a container that a fake kubelet admitted.

    Like a real container, it has only its own socket. `server` and `clientset` are the test's, and have every right.

    Args:
        requests: As for `FakeKubelet.admit`.
        server: One that is not open yet. It runs on a thread. By default, a new `FakeServer`. It shares the API
            with pods, unless its flags say otherwise.
    """

    clientset: Clientset
    """An open clientset. Pass its calls to `run`."""

    def __init__(self, requests: int | Mapping[str, int] = 1, *, server: FakeServer | None = None) -> None:
        self.server = server or FakeServer()
        """The pod's server. Pass its async controls to `run`."""
        self.gpus: list[str] = []
        """The names of the GPUs that the pod holds, in whole or in part."""
        self._requests = requests

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which a child process runs in this pod, even while several are open."""
        return {name: value for name, value in (dict(os.environ) | self._variables).items() if value is not None}

    def run(self, awaitable: Awaitable[T]) -> T:
        """Runs an awaitable on the server's thread and returns its result, as in `pod.run(pod.server.restart())`."""

        async def awaited() -> T:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(awaited(), self._loop).result()

    def inject_xid(self, code: int, *, gpu: int = 0, mig: int | None = None) -> None:
        """Raises an Xid on one of the pod's own GPUs, or on that GPU's MIG device with this index."""
        self.run(self.server.inject_xid(self.gpus[gpu], code, mig=mig))

    def set_condition(self, condition: Condition, *, gpu: int = 0) -> None:
        """Sets a condition on one of the pod's own GPUs, as a monitor or an operator would."""
        self.run(self.clientset.device_v1alpha1.gpus.set_condition(self.gpus[gpu], condition))

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """Inside the block, `this_pod()` finds this one of several open pods, and a `Manager` finds its node."""
        with self.server.as_default(), using_variables(self._variables):
            yield

    @staticmethod
    def _export_variables() -> None:
        """Puts the only open pod's variables into the environment, in place of those that an earlier call put there."""
        _exported.close()
        if len(_open_pods) == 1:
            _exported.enter_context(using_variables(_open_pods[0]._variables))  # noqa: SLF001
        elif _open_pods:
            _exported.enter_context(using_variables({TARGET_VARIABLE: _SEVERAL_PODS}))

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="container-")))
            self._loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            stack.callback(thread.join)
            thread.start()
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            stack.callback(lambda: self.run(self._loop.shutdown_default_executor()))
            opened = contextlib.AsyncExitStack()
            stack.callback(lambda: self.run(opened.aclose()))
            self._variables = self.run(self._start(opened, root))
            _open_pods.append(self)
            stack.callback(self._export_variables)
            stack.callback(_open_pods.remove, self)
            self._export_variables()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def _start(self, opened: contextlib.AsyncExitStack, root: Path) -> dict[str, str | None]:
        self.server._simulation.shares_api_by_default = True  # noqa: SLF001
        await opened.enter_async_context(self.server)
        self.clientset = await opened.enter_async_context(self.server.clientset())
        gpus = self.clientset.device_v1alpha1.gpus
        kubelet = await opened.enter_async_context(self.server.kubelet())
        admission = await kubelet.admit("job", self._requests)
        await self.server.settle()
        listed = sorted((await gpus.list()).items, key=lambda gpu: gpu.status.hardware.index)
        self.gpus = [gpu.metadata.name for gpu in listed if gpu.status.allocations]
        auxiliaries = (await self.clientset.device_v1alpha1.auxiliary_devices.list()).items
        nodes_by_variable = {f"NVIDIA_{aux.metadata.name.upper()}": aux.status.device_nodes for aux in auxiliaries}
        hardware = {gpu.metadata.name: gpu.status.hardware for gpu in listed}
        variables = start_container(root, admission, Path(self.server.cdi_root), hardware, nodes_by_variable)
        # Nothing listens at this target, as in a real container. It keeps the job from a server of this machine.
        ours = {TARGET_VARIABLE: f"unix://{root}/no-socket", CONTAINER_ROOT_VARIABLE: str(root)}
        return {VISIBLE_DEVICES: "", DEVICES_VARIABLE: "", "CUDA_VISIBLE_DEVICES": None} | variables | ours
