"""A clientset that calls the real server's code in-process, without a socket."""

import asyncio
import contextlib
import dataclasses
import inspect
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NoReturn, Self

from google.protobuf.message import Message

from deviceapi.errors import ApiError, DeadlineExceeded
from deviceapi.internal.runtime.arguments import as_iterable, check_function, check_type, wrong_type
from deviceapi.objects import Object, to_wire
from deviceapi_client import Call, Clientset, Interceptor
from deviceapi_client._transport.grpc_transport import Transport, Unreachable
from deviceapi_fake._clock import FakeClock
from deviceapi_fake._crashes import recorder
from deviceapi_fake._profiles import DEFAULT_PROFILE
from deviceapi_fake._server import FakeServer
from deviceapi_server.api.service import Service
from deviceapi_server.api.writers import current_writer, writer_of

Reactor = Callable[[Call], Object | Awaitable[Object | None] | None]


class FakeClientset(Clientset):
    """A `Clientset` whose calls go straight to a `FakeServer` of its own, so they get the real server's answers.

    Args:
        flags: Any of `device-apiserver`'s, such as `--kind=widgets`.
        objects: Created at the first start, beside the simulated GPUs. Entering again finds what was stored.
        gpus, profile, clock: As for `FakeServer`.
        user_agent, interceptors: As for `Clientset`.
    """

    def __init__(
        self,
        *flags: str,
        objects: Sequence[Object] = (),
        gpus: int | None = None,
        profile: str | os.PathLike[str] = DEFAULT_PROFILE,
        clock: FakeClock | None = None,
        user_agent: str = "",
        interceptors: Sequence[Interceptor] = (),
    ) -> None:
        self._server = _SocketlessServer(*flags, gpus=gpus, profile=profile, clock=clock)
        self.server: FakeServer = self._server
        """The fake server behind this clientset, for its fault controls and `settle`."""
        self.actions: list[Call] = []
        """Every call so far, oldest first. Clear it when you like."""
        self._objects = list(as_iterable("objects", objects, "objects"))
        for obj in self._objects:
            check_type("each of objects", obj, Object, "an object such as a Gpu")
        self._reactions = _Reactions(self.actions)
        self._created = 0
        super().__init__(user_agent=user_agent, interceptors=interceptors, clock=self.server.clock)
        self._connection.interceptors.append(self._reactions)
        self._server.belong_to(self)

    def add_reactor(self, verb: str, reactor: Reactor, *, kind: type[Object] | None = None) -> None:
        """Runs `reactor(call)` before each call of a verb, or of any for "*". The one added last runs first.

        It may be async. It raises to fail the call, returns an object to answer a get or a write in the server's
        place, or returns None to let the call go on.
        """
        check_type("verb", verb, str, "a str such as 'set_condition'")
        check_function("reactor", reactor, "call")
        if kind is not None and not (isinstance(kind, type) and issubclass(kind, Object)):
            raise wrong_type("kind", kind, "a class such as Gpu")
        self._reactions.reactors.insert(0, (verb, kind._kind.name if kind else "", reactor))

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        interceptors = self._connection.interceptors
        self._connection.interceptors = []
        try:
            if not self._server.keeps_objects:
                self._created = 0
            for obj in self._objects[self._created :]:
                await self.resource(type(obj)).create(obj)
                self._created += 1
        except BaseException:
            await self.__aexit__()
            raise
        finally:
            self._connection.interceptors = interceptors
        return self

    async def _connect(self) -> Transport:
        return _DirectTransport(await self._server.__aenter__(), writer_of(self._user_agent))


class _SocketlessServer(FakeServer):
    """A `FakeServer` that listens on no socket, and belongs to one `FakeClientset`."""

    def as_default(self) -> NoReturn:
        raise RuntimeError("a FakeClientset has no socket for others to find; use a FakeServer")

    def belong_to(self, clientset: Clientset) -> None:
        self._simulation.has_sockets = False
        self._simulation.clientsets.append(clientset)

    @property
    def keeps_objects(self) -> bool:
        """Whether stored objects survive a restart of the server."""
        return self._simulation.disk is not None or self._simulation.running.settings.datastore is not None

    @property
    def service(self) -> Service:
        if self._simulation.server is None:
            raise Unreachable("the fake server is stopped")
        return self._simulation.server.service


class _Reactions(Interceptor):
    """The interceptor that records every call, and runs the reactors."""

    def __init__(self, actions: list[Call]) -> None:
        self._actions = actions
        self.reactors: list[tuple[str, str, Reactor]] = []

    async def unary(self, call: Call, proceed: Callable[[Call], Awaitable[Message]]) -> Message:
        answer = await self._react(call)
        if answer is None:
            return await proceed(call)
        kind = answer._kind
        wire = to_wire(answer)
        response: Message = kind.rpcs["get"].response(**{kind.field: wire}) if call.verb == "get" else wire
        return response

    async def stream(self, call: Call, proceed: Callable[[Call], AsyncIterator[Message]]) -> AsyncIterator[Message]:
        await self._react(call)
        async for response in proceed(call):
            yield response

    async def _react(self, call: Call) -> Object | None:
        self._actions.append(dataclasses.replace(call))
        for verb, kind, reactor in self.reactors:
            if verb in ("*", call.verb) and kind in ("", call.kind):
                try:
                    answer: Any = reactor(call)
                    answer = await answer if inspect.isawaitable(answer) else answer
                except ApiError as error:
                    recorder.note_injected(error)
                    raise
                if isinstance(answer, Object):
                    if call.verb in ("list", "watch"):
                        raise TypeError(f"a reactor cannot answer a {call.verb}; create the objects instead")
                    return answer
        return None


class _DirectTransport:
    """A transport that calls the server's service directly."""

    def __init__(self, server: _SocketlessServer, writer: str) -> None:
        self._server = server
        self._writer = writer

    async def unary(self, call: Call) -> bytes:
        token = current_writer.set(self._writer)
        try:
            async with asyncio.timeout(call.timeout):
                await asyncio.sleep(0)  # A real call always yields to other tasks, and code may rely on that.
                return await self._server.service.call(call.method, call.request.SerializeToString())
        except TimeoutError:
            raise DeadlineExceeded(f"the server did not answer {call.verb} within {call.timeout} s") from None
        finally:
            current_writer.reset(token)

    async def stream(self, call: Call) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(
            self._server.service.stream(call.method, call.request.SerializeToString())
        ) as responses:
            async for response in responses:
                yield response

    async def close(self) -> None:
        await self._server.__aexit__()
