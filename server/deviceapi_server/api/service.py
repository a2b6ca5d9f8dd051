"""The Device API apart from any transport: bytes in, bytes or an ApiError out."""

import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any

from deviceapi.errors import ApiError, Forbidden, Invalid, Unavailable, Unimplemented
from deviceapi.runtime import Kind
from deviceapi_server.api.methods import Method
from deviceapi_server.api.requests import decode
from deviceapi_server.api.socket_quota import SocketQuota
from deviceapi_server.system.parts import Part, Recorder, Statistic

log = logging.getLogger(__name__)

BeforeCall = Callable[[Kind, str], Awaitable[None]]
"""Hears of each call, by kind and verb, and may delay or fail it."""


class Service(Part):
    """What one socket offers. Every call ends in an answer or an ApiError, and is counted."""

    def __init__(self, share: SocketQuota, recorder: Recorder, before_call: BeforeCall | None) -> None:
        self.share = share
        self.methods: dict[str, Method] = {}
        """By gRPC's path."""
        self.watchers = 0
        self._recorder = recorder
        self._before_call = before_call

    def statistics(self) -> Iterator[Statistic]:
        yield Statistic("watchers", "Open watches", ("socket",), {(self.share.limits.socket,): self.watchers})

    def check_allowed(self, method: Method) -> None:
        if self.share.is_read_only and not method.only_reads:
            with self._reported(method):
                raise Forbidden("this socket is read-only; write through the server's main socket")

    async def call(self, path: str, data: bytes) -> bytes:
        method = self._find(path)
        if method.verb == "list":
            (answer,) = [each async for each in self.list(path, data)]
            return answer
        with self._reported(method):
            response: bytes = await method.handler(await self._admit(method, data))
            return response

    async def list(self, path: str, data: bytes) -> AsyncGenerator[bytes, None]:
        """As `call`, for a transport that resumes it once the peer has taken the one answer."""
        method = self._find(path)
        async with contextlib.AsyncExitStack() as until_taken:
            with self._reported(method):
                responses = method.handler(await self._admit(method, data))
                response = await anext(await until_taken.enter_async_context(contextlib.aclosing(responses)))
            yield response

    async def stream(self, path: str, data: bytes) -> AsyncGenerator[bytes, None]:
        method = self._find(path)
        with self._reported(method):
            request = await self._admit(method, data)
            if self.watchers >= (limit := self.share.limits.watchers):
                raise Unavailable(f"the limit of {limit} watchers on this socket is reached; share an informer")
            self.watchers += 1
            try:
                async with contextlib.aclosing(method.handler(request)) as responses:
                    async for response in responses:
                        yield response
                        del response  # Its room has been given back, and the next may be long in coming.
            finally:
                self.watchers -= 1

    def _find(self, path: str) -> Method:
        if path not in self.methods:
            raise Unimplemented(f"this server does not serve {path}")
        self.check_allowed(self.methods[path])
        return self.methods[path]

    async def _admit(self, method: Method, data: bytes) -> Any:
        if len(data) > (limit := self.share.limits.request_bytes):
            raise Invalid(f"the request has {len(data)} bytes; the limit is {limit}")
        if self._before_call:
            await self._before_call(method.kind, method.verb)
        return decode(method.rpc.request, data)

    @contextlib.contextmanager
    def _reported(self, method: Method) -> Iterator[None]:
        code = "CANCELLED"
        started = time.monotonic()
        try:
            yield
            code = "OK"
        except ApiError as error:
            code = error.code
            raise
        except Exception:
            code = ApiError.code
            log.exception("%s failed", method.rpc.name)
            raise ApiError(f"{method.rpc.name} failed inside the server; its log has the cause") from None
        finally:
            seconds = None if method.rpc.streams else time.monotonic() - started
            self._recorder.call(method.kind.name, method.verb, code, seconds)
