"""The clientset, which gives access to every kind's client."""

import os
from collections.abc import Sequence
from typing import ClassVar, Self, TypeVar

from deviceapi.clock import Clock
from deviceapi.errors import Invalid
from deviceapi.internal.runtime.addresses import DEFAULT_TARGET, TARGET_VARIABLE, socket_path
from deviceapi.internal.runtime.arguments import as_iterable, check_seconds, check_text, check_type
from deviceapi.internal.runtime.openable import Openable
from deviceapi.internal.vocabulary import SDK_USER_AGENT
from deviceapi.objects import Object
from deviceapi_client._clients.discovery import discover_kinds
from deviceapi_client._clients.resource import ResourceClient
from deviceapi_client._generated.device_v1alpha1 import DeviceV1alpha1Client
from deviceapi_client._statistics import ClientsetStatistics
from deviceapi_client._transport.connection import Connected, Connection, forked_error, require_kubernetes
from deviceapi_client._transport.grpc_transport import GrpcTransport, Transport
from deviceapi_client._transport.interceptors import Interceptor

T = TypeVar("T", bound=Object)

DEFAULT_TIMEOUT = 30.0
_CLUSTER_RETRY_PAUSES = 0.5, 30.0


def default_target() -> str:
    """Returns the target of a clientset that is given none. An open fake replaces this function."""
    return os.environ.get(TARGET_VARIABLE) or DEFAULT_TARGET


class Clientset(Connected, Openable):
    """A connection to the node's Device API server, open inside `async with`, or from `open` to `close`.

    It may be built anywhere, and entered again after it is left. Entering does not need the server to be up: while it
    is down calls raise `Unavailable`, and informers wait for it.

    Args:
        target: `unix:///path`. By default `$NVIDIA_DEVICE_API_TARGET`, or else the server's default socket.
            While a `FakeServer` is open in this process, the default is that server.
        timeout: The deadline, in seconds, of calls that are given none. Watches have no deadline.
        user_agent: Names your program to the server, which notes it as the `writer` of conditions and events.
        interceptors: Run around every call, the first outermost.
        clock: The clock for requeues and resyncs. Tests pass a `FakeClock`.
    """

    _grpc_pid: ClassVar[int | None] = None

    def __init__(
        self,
        target: str | os.PathLike[str] | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        user_agent: str = "",
        interceptors: Sequence[Interceptor] = (),
        clock: Clock | None = None,
    ) -> None:
        check_type("target", target, (str, os.PathLike, type(None)), "a str such as 'unix:///path'")
        check_seconds("timeout", timeout)
        check_text("user_agent", user_agent)
        check_type("clock", clock, (Clock, type(None)), "a Clock")
        interceptors = list(as_iterable("interceptors", interceptors, "Interceptors"))
        for interceptor in interceptors:
            check_type("each of interceptors", interceptor, Interceptor, "an Interceptor")
        self._target = None if target is None else os.fspath(target)
        self._user_agent = f"{user_agent} {SDK_USER_AGENT}".strip()
        self._cluster: tuple[str | None, str | None] | None = None
        super().__init__(Connection(interceptors, timeout, clock or Clock()))
        self._connection.user_agent = self._user_agent

    @staticmethod
    def for_cluster(
        *,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        user_agent: str = "",
        interceptors: Sequence[Interceptor] = (),
        clock: Clock | None = None,
    ) -> "Clientset":
        """Returns a clientset for the Gpus, GpuNodes and other mirrored objects of every node that runs `device-agent`.

        It finds the cluster by `kubeconfig` or `$KUBECONFIG`, else as the pod's service account, else by
        `~/.kube/config`. A write returns once the node has applied it. It needs the `kubernetes` extra.
        """
        check_type("kubeconfig", kubeconfig, (str, os.PathLike, type(None)), "the path of a file")
        check_type("context", context, (str, type(None)), "the name of a context")
        clientset = Clientset(timeout=timeout, user_agent=user_agent, interceptors=interceptors, clock=clock)
        clientset._use_cluster(None if kubeconfig is None else os.fspath(kubeconfig), context)
        return clientset

    def _use_cluster(self, kubeconfig: str | None, context: str | None) -> None:
        self._cluster = (kubeconfig, context)
        self._connection.retry_pauses = _CLUSTER_RETRY_PAUSES
        self._connection.any_version = "0"

    @property
    def device_v1alpha1(self) -> DeviceV1alpha1Client:
        """The clients of `gpus`, `gpu_nodes`, `auxiliary_devices`, `nics` and `events`."""
        return DeviceV1alpha1Client(self)

    @property
    def clock(self) -> Clock:
        """Read the time here, and your code follows a test's `FakeClock`."""
        return self._connection.clock

    def resource(self, kind: type[T], namespace: str = "") -> ResourceClient[T]:
        """Returns a client for any generated kind. Without a namespace, lists and watches cover them all."""
        return ResourceClient(self._connection, kind, namespace)

    async def discover_kinds(self, *, timeout: float | None = None) -> list[type[Object]]:
        """Returns a class for each user's kind that the server serves, or that the cluster has a definition for.

        It is for tools that lack the generated code. The spec and the status of such an object are protobuf messages.
        """
        return await discover_kinds(self._connection, timeout)

    def add_interceptor(self, interceptor: Interceptor) -> None:
        """Runs the interceptor around every later call, outside the existing interceptors."""
        check_type("interceptor", interceptor, Interceptor, "an Interceptor")
        self._connection.interceptors.insert(0, interceptor)

    def statistics(self) -> ClientsetStatistics:
        """Returns a snapshot of every informer and controller that runs on this clientset."""
        return ClientsetStatistics(
            informers=tuple(each.statistics() for each in list(self._connection.informers)),
            controllers=tuple(each.statistics() for each in list(self._connection.controllers)),
            election=self._connection.election(),
        )

    async def __aenter__(self) -> Self:
        if self._connection.is_open:
            raise RuntimeError("the clientset is already open")
        self._connection.open(await self._connect())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.close()

    async def _connect_to_cluster(self, kubeconfig: str | None, context: str | None) -> Transport:
        require_kubernetes()
        from deviceapi_client._fleet.transport import FleetTransport

        transport = FleetTransport(kubeconfig, context, self._user_agent, self.clock)
        await transport.open()
        self._connection.full_name = transport.reader.full_name
        self._connection.share_cluster(transport.cluster)
        return transport

    async def _connect(self) -> Transport:
        if self._cluster:
            return await self._connect_to_cluster(*self._cluster)
        if Clientset._grpc_pid not in (None, os.getpid()):
            raise forked_error()
        try:
            path = socket_path(self._target or default_target())
        except ValueError as error:
            raise Invalid(str(error) if self._target else f"{TARGET_VARIABLE}: {error}") from None
        Clientset._grpc_pid = os.getpid()
        return GrpcTransport(path, self._user_agent)
