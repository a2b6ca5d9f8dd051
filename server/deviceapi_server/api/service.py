"""The Device API without its transport: it takes a request's bytes, and returns bytes or raises an ApiError."""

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
"""This hook runs before each call, with its kind and verb, and may delay or fail it."""


class Service(Part):
    """A service dispatches one socket's calls. Every call ends in a response or an ApiError, and is counted."""

    def __init__(self, quota: SocketQuota, recorder: Recorder, before_call: BeforeCall | None) -> None:
        self.quota = quota
        self.methods: dict[str, Method] = {}
        """The keys are gRPC paths."""
        self.watchers = 0
        self._recorder = recorder
        self._before_call = before_call

    def statistics(self) -> Iterator[Statistic]:
        yield Statistic("watchers", "Open watches", ("socket",), {(self.quota.limits.socket,): self.watchers})

    def check_allowed(self, method: Method) -> None:
        writes = self.quota.limits.writes
        if not (method.only_reads or writes is None or method.verb in writes):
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
        """Yields a list's one response. The transport resumes it once the client has read that, to free its bytes."""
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
            limit = self.quota.limits.watchers
            if self.watchers >= limit:
                raise Unavailable(f"the limit of {limit} watchers on this socket is reached; share an informer")
            self.watchers += 1
            try:
                async with contextlib.aclosing(method.handler(request)) as responses:
                    async for response in responses:
                        yield response
                        del response  # Its bytes are no longer reserved, and the next response may be far off.
            finally:
                self.watchers -= 1

    def _find(self, path: str) -> Method:
        if path not in self.methods:
            raise Unimplemented(f"this server does not serve {path}")
        self.check_allowed(self.methods[path])
        return self.methods[path]

    async def _admit(self, method: Method, data: bytes) -> Any:
        limit = self.quota.limits.request_bytes
        if len(data) > limit:
            raise Invalid(f"the request has {len(data)} bytes; the limit is {limit}")
        if self._before_call:
            await self._before_call(method.kind, method.verb)
        return decode(method.rpc.request, data)

    @contextlib.contextmanager
    def _reported(self, method: Method) -> Iterator[None]:
        """Records the call's outcome in the metrics, and turns an unexpected exception into a logged ApiError."""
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
