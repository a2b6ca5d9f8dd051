"""The connection that all clients, informers and controllers of one clientset share."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

from google.protobuf.message import DecodeError

from deviceapi.clock import Clock
from deviceapi.errors import ApiError, Invalid, Unimplemented
from deviceapi.internal.runtime.arguments import check_seconds
from deviceapi.internal.vocabulary import BUILT_IN_PACKAGE, READ_VERBS, WRITE_VERBS
from deviceapi.runtime import Kind, Rpc
from deviceapi_client._statistics import ControllerStatistics, ElectionStatistics, InformerStatistics
from deviceapi_client._transport.grpc_transport import Transport
from deviceapi_client._transport.interceptors import Call, Interceptor

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Cluster

log = logging.getLogger("deviceapi_client")

# A server that serves a kind implements all of these. Only a custom method can be left undefined by its binding.
_STANDARD_VERBS = (*READ_VERBS, *WRITE_VERBS)

LIST_KINDS = f"/{BUILT_IN_PACKAGE}.DiscoveryService/ListKinds"


class NeedsTheNode(Unimplemented):
    """The call works only on a node's own socket, and never through the cluster."""


class KindNotServed(Unimplemented):
    """The server does not serve this user-defined kind. It may later, so watches keep retrying."""


class RunningInformer(Protocol):
    """This is what a connection needs of an informer, whose module it cannot import."""

    def statistics(self) -> InformerStatistics: ...

    def lacks(self, write: Any) -> bool: ...


class RunningController(Protocol):
    """This is what a connection needs of a controller, whose module it cannot import."""

    def statistics(self) -> ControllerStatistics: ...


class Connection:
    """A connection sends calls through the interceptors. Only the process and event loop that opened it may use it."""

    def __init__(self, interceptors: Sequence[Interceptor], timeout: float | None, clock: Clock) -> None:
        self.interceptors = list(interceptors)
        self.timeout = timeout
        self.clock = clock
        self.informers: list[RunningInformer] = []
        self.controllers: list[RunningController] = []
        self.on_return: list[Callable[[], None]] = []
        """These are called when a watch reconnects after a failure."""
        self.retry_pauses = 0.02, 0.3
        """A watch's first and longest back-off, in seconds. They are short, because a local server restarts quickly."""
        self.full_name: Callable[[Kind, str, float | None], Awaitable[str]] = _unchanged_name
        """Expands a short name. In a cluster, a GPU's UUID stands for its full name."""
        self.any_version = ""
        """The resource version with which a list may come from a cache. Only a cluster has one."""
        self.election: Callable[[], ElectionStatistics | None] = lambda: None
        self.user_agent = ""
        self._transport: Transport | None = None
        self._cluster: Cluster | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = 0

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    @property
    def is_in_outage(self) -> bool:
        return any(informer.statistics().problem for informer in self.informers)

    def open(self, transport: Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._logging_in = asyncio.Lock()
        self._own_cluster = contextlib.AsyncExitStack()

    async def close(self) -> None:
        transport = self._transport
        self._transport = None
        self._cluster = None
        self.election = lambda: None
        if transport and self._pid == os.getpid():
            async with self._own_cluster:
                await transport.close()

    def share_cluster(self, cluster: Cluster) -> None:
        """Has `cluster()` return this one, which the transport opens and closes."""
        self._cluster = cluster

    async def cluster(self) -> Cluster:
        """Returns the one client of the Kubernetes API server. A connection to a node logs in when first asked."""
        self.transport()
        async with self._logging_in:
            if self._cluster is None:
                require_kubernetes()
                from deviceapi.internal.cluster.connection import Cluster

                cluster = Cluster(None, None, self.user_agent, self.clock)
                self._cluster = await self._own_cluster.enter_async_context(cluster)
            return self._cluster

    def transport(self) -> Transport:
        if self._transport is None:
            raise RuntimeError("the clientset is not open; use it inside 'async with', or await its open()")
        if self._pid != os.getpid():
            raise forked_error()
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError("the clientset was opened on another event loop; open one on each loop that needs it")
        return self._transport

    async def unary(self, kind: Kind, verb: str, request: Any, name: str, timeout: float | None) -> Any:
        check_seconds("timeout", timeout)
        transport = self.transport()
        rpc = find_rpc(kind, verb)

        async def send(call: Call) -> Any:
            log.debug("%s %s %r", verb, kind.name, name)
            try:
                return _decode(rpc, await transport.unary(call))
            except Unimplemented as error:
                raise _explained(error, kind, verb) from None

        proceed: Any = send
        for interceptor in reversed(self.interceptors):
            proceed = functools.partial(_through, interceptor.unary, proceed)
        timeout = self.timeout if timeout is None else timeout
        return await proceed(
            Call(kind=kind.name, verb=verb, name=name, method=rpc.path, request=request, timeout=timeout, schema=kind)
        )

    async def stream(self, kind: Kind, verb: str, request: Any) -> AsyncGenerator[Any, None]:
        transport = self.transport()
        rpc = find_rpc(kind, verb)
        async with contextlib.AsyncExitStack() as opened:
            # Every layer is closed from here, so that an interceptor need not close the one beneath it.
            def closing(responses: AsyncIterator[Any]) -> AsyncIterator[Any]:
                if isinstance(responses, AsyncGenerator):
                    opened.push_async_callback(responses.aclose)
                return responses

            async def send(call: Call) -> AsyncIterator[Any]:
                log.debug("watch %s", kind.name)
                try:
                    async with contextlib.aclosing(transport.stream(call)) as responses:
                        async for response in responses:
                            yield _decode(rpc, response)
                except Unimplemented as error:
                    raise _explained(error, kind, verb) from None

            def layer(hook: Any, inner: Any) -> Any:
                return lambda call: closing(hook(call, inner))

            proceed = layer(lambda call, _: send(call), None)
            for interceptor in reversed(self.interceptors):
                proceed = layer(interceptor.stream, proceed)
            call = Call(
                kind=kind.name, verb="watch", name="", method=rpc.path, request=request, timeout=None, schema=kind
            )
            async for response in proceed(call):
                yield response


class Connected:
    """This base class holds a connection. It lets SDK objects share one without making it a public attribute."""

    def __init__(self, source: Connection | Connected) -> None:
        self._connection: Connection = source if isinstance(source, Connection) else self._connection_of(source)

    @staticmethod
    def _connection_of(other: Connected) -> Connection:
        return other._connection


def require_kubernetes() -> None:
    if find_spec("kubernetes") is None:
        raise Invalid("a cluster needs an extra: pip install 'node-device-api[kubernetes]'")


async def _unchanged_name(_: Kind, name: str, __: float | None) -> str:
    return name


def _through(hook: Any, proceed: Any, call: Call) -> Any:
    return hook(call, proceed)


def find_rpc(kind: Kind, verb: str) -> Rpc:
    if verb not in kind.rpcs:
        raise Unimplemented(f"{kind.name} does not have the verb {verb.removesuffix('_batches')}")
    return kind.rpcs[verb]


def _explained(error: Unimplemented, kind: Kind, verb: str) -> Unimplemented:
    """Turns the error into `KindNotServed`, with the remedy, if it means that the server lacks a user's kind."""
    is_built_in = kind.service.startswith(f"{BUILT_IN_PACKAGE}.")
    if is_built_in or verb not in _STANDARD_VERBS or isinstance(error, NeedsTheNode):
        return error
    return KindNotServed(
        f"{str(error).rstrip('!.')}; start the server with --kind and the package that has {kind.name}, "
        "or put its descriptor file in the folder of --kind-descriptors"
    )


def _decode(rpc: Rpc, data: bytes) -> Any:
    try:
        return rpc.response.FromString(data)
    except DecodeError:
        raise ApiError(f"the answer to {rpc.name} is not a {rpc.response.DESCRIPTOR.name}") from None


def forked_error() -> RuntimeError:
    return RuntimeError(
        "this process is a fork of one that had used gRPC, which does not survive a fork; "
        "start children with subprocess, or with multiprocessing's 'spawn' method"
    )
