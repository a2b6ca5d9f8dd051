"""Makes, shares and runs informers."""

import asyncio
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from deviceapi.internal.runtime.arguments import check_seconds, check_text, check_type
from deviceapi.internal.runtime.openable import Openable
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._clientset import Clientset
from deviceapi_client._generated.device_v1alpha1 import DeviceV1alpha1Informers
from deviceapi_client._informers.informer import Informer, SharedInformer
from deviceapi_client._kubernetes.kinds import KubernetesKind, KubernetesObject
from deviceapi_client._transport.collection import Collection
from deviceapi_client._transport.connection import Connected
from deviceapi_client._watches.reflector import STALL_SECONDS

if TYPE_CHECKING:
    from deviceapi_client._kubernetes.informer import KubernetesInformer

T = TypeVar("T", bound=Object)
K = TypeVar("K", bound=KubernetesObject)


class InformerFactory(Connected, Openable):
    """A factory shares one informer for each kind and selection. They run inside `async with`, which fails if one dies.

    Args:
        clientset: An open clientset.
        resync_period: Hands every cached object to `on_update` again this often, in seconds.
        stall_timeout: After this many seconds of silence the server counts as frozen, and the watch is opened anew.
    """

    def __init__(
        self, clientset: Clientset, *, resync_period: float | None = None, stall_timeout: float = STALL_SECONDS
    ) -> None:
        check_type("clientset", clientset, Clientset, "a Clientset")
        check_seconds("resync_period", resync_period)
        check_seconds("stall_timeout", stall_timeout)
        if not (stall_timeout > 0 and (resync_period or 0) >= 0):
            raise ValueError("stall_timeout must be above 0, and resync_period cannot be negative")
        super().__init__(clientset)
        self._resync_period = resync_period
        self._stall_timeout = stall_timeout
        self._informers: dict[tuple[type, str, str, str], SharedInformer[Any] | KubernetesInformer[Any]] = {}
        self._tasks: TaskScope | None = None

    @property
    def device_v1alpha1(self) -> DeviceV1alpha1Informers:
        """The informers of `gpus`, `gpu_nodes`, `auxiliary_devices`, `nics` and `events`."""
        return DeviceV1alpha1Informers(self)

    @overload
    def informer_for(
        self, kind: type[T], *, namespace: str = "", label_selector: str = "", field_selector: str = ""
    ) -> Informer[T]: ...

    @overload
    def informer_for(
        self, kind: type[K], *, namespace: str = "", label_selector: str = "", field_selector: str = ""
    ) -> "KubernetesInformer[K]": ...

    def informer_for(
        self, kind: type[Any], *, namespace: str = "", label_selector: str = "", field_selector: str = ""
    ) -> "Informer[Any] | KubernetesInformer[Any]":
        """Returns the shared informer of a kind, and starts it if it is new.

        The kind is a generated one, or a model of the `kubernetes` package such as V1Pod, read from the cluster.
        """
        check_text("namespace", namespace)
        check_text("label_selector", label_selector)
        check_text("field_selector", field_selector)
        is_generated = isinstance(kind, type) and issubclass(kind, Object)
        if is_generated:
            namespace = Collection(self._connection, kind, namespace).namespace
        elif not KubernetesKind.of(kind).namespaced:
            namespace = ""
        slot = kind, namespace, label_selector, field_selector
        if slot not in self._informers:
            self._informers[slot] = self._new_informer(*slot) if is_generated else self._new_kubernetes_informer(*slot)
            if self._tasks:
                self._informers[slot].start(self._tasks)
        return self._informers[slot]

    def _new_informer(self, kind: type[T], namespace: str, labels: str, fields: str) -> SharedInformer[T]:
        collection = Collection(self._connection, kind, namespace)
        selector = Selector(kind._kind, labels, fields)
        return SharedInformer(collection, selector, self._resync_period, self._stall_timeout)

    def _new_kubernetes_informer(
        self, kind: type[K], namespace: str, labels: str, fields: str
    ) -> "KubernetesInformer[K]":
        from deviceapi_client._kubernetes.informer import KubernetesInformer

        return KubernetesInformer(self._connection, kind, namespace, labels, fields, self._resync_period)

    async def wait_for_sync(self, timeout: float | None = None) -> None:
        """Returns once every informer asked for so far has synced."""
        check_seconds("timeout", timeout)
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
