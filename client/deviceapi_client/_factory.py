"""Makes, shares and runs informers."""

import asyncio
from types import TracebackType
from typing import Any, Self, TypeVar

from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._clientset import Clientset
from deviceapi_client._generated.device_v1alpha1 import DeviceV1alpha1Informers
from deviceapi_client._informers.informer import Informer, SharedInformer
from deviceapi_client._transport.collection import Collection
from deviceapi_client._transport.connection import Connected
from deviceapi_client._watches.reflector import STALL_SECONDS

T = TypeVar("T", bound=Object)


class InformerFactory(Connected):
    """A factory shares one informer for each kind and selection. They run inside `async with`, which fails if one dies.

    Args:
        clientset: An open clientset.
        resync_period: Hands every cached object to `on_update` again this often, in seconds.
        stall_timeout: After this many seconds of silence the server counts as frozen, and the watch is opened anew.
    """

    def __init__(
        self, clientset: Clientset, *, resync_period: float | None = None, stall_timeout: float = STALL_SECONDS
    ) -> None:
        if not (stall_timeout > 0 and (resync_period or 0) >= 0):
            raise ValueError("stall_timeout must be above 0, and resync_period cannot be negative")
        super().__init__(clientset)
        self._resync_period = resync_period
        self._stall_timeout = stall_timeout
        self._informers: dict[tuple[type, str, str, str], SharedInformer[Any]] = {}
        self._tasks: TaskScope | None = None

    @property
    def device_v1alpha1(self) -> DeviceV1alpha1Informers:
        """The informers of `gpus`, `gpu_nodes` and `auxiliary_devices`."""
        return DeviceV1alpha1Informers(self)

    def informer_for(
        self, kind: type[T], *, namespace: str = "", label_selector: str = "", field_selector: str = ""
    ) -> Informer[T]:
        """Returns the shared informer of any generated kind, and starts it if it is new."""
        collection = Collection(self._connection, kind, namespace)
        slot = kind, collection.namespace, label_selector, field_selector
        if slot not in self._informers:
            selector = Selector(kind._kind, label_selector, field_selector)
            self._informers[slot] = SharedInformer(collection, selector, self._resync_period, self._stall_timeout)
            if self._tasks:
                self._informers[slot].start(self._tasks)
        return self._informers[slot]

    async def wait_for_sync(self, timeout: float | None = None) -> None:
        """Returns once every informer asked for so far has synced."""
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        for informer in list(self._informers.values()):
            left = None if deadline is None else round(max(deadline - asyncio.get_running_loop().time(), 0), 2)
            await informer.wait_for_sync(left)

    async def __aenter__(self) -> Self:
        if self._tasks:
            raise RuntimeError("the informer factory is already running")
        self._connection.transport()
        self._tasks = await TaskScope().__aenter__()
        for informer in self._informers.values():
            informer.start(self._tasks)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        tasks = self._tasks
        informers = self._informers
        self._tasks = None
        self._informers = {}
        assert tasks is not None
        for informer in informers.values():
            informer.stop()
        await tasks.__aexit__(kind, error, traceback)
