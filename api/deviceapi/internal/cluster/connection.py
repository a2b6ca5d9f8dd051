"""The one connection to a cluster, which sends plain JSON through the `kubernetes` package's client.

It needs the `kubernetes` extra.
"""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, Self

import aiohttp
import msgspec
from kubernetes.aio import client, config

from deviceapi.clock import Clock
from deviceapi.errors import (
    AlreadyExists,
    ApiError,
    DeadlineExceeded,
    FailedPrecondition,
    Forbidden,
    Unavailable,
)
from deviceapi.internal.cluster.api_client import connect
from deviceapi.internal.cluster.http_errors import error_for
from deviceapi.internal.runtime.backoff import Backoff

Document = dict[str, Any]
Query = Mapping[str, str]

REQUEST_SECONDS = 30.0
STRATEGIC_MERGE = "application/strategic-merge-patch+json"
_MOST_REQUESTS_AT_ONCE = 64
_PAGE_SIZE = "500"
# Each watch asks the API server to end it after a time in this range, so that a dead connection is noticed soon after.
_WATCH_SECONDS = (120, 240)


class NamespaceTerminating(Forbidden):
    """The namespace is being deleted, and so accepts no new objects."""


class NotDefined(Unavailable):
    """The cluster lacks one of our custom resource definitions."""


class NotAuthenticated(Unavailable):
    """The cluster rejects the credentials. It is worth a retry, since tokens are renewed."""


class Cluster:
    """Makes requests and watches, inside `async with`. Every failure is raised as one of `deviceapi.errors`."""

    def __init__(self, kubeconfig: str | None, context: str | None, user_agent: str, clock: Clock) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._user_agent = user_agent
        self.clock = clock
        self._request_semaphore = asyncio.Semaphore(_MOST_REQUESTS_AT_ONCE)
        self._exit_stack = contextlib.AsyncExitStack()
        self._server_time = clock.now()
        self._server_time_read_at = clock.monotonic()

    @classmethod
    def using(cls, api: client.ApiClient) -> Self:
        """Wraps a client that the caller has logged in and will close. The result needs no `async with`."""
        cluster = cls(None, None, "", Clock())
        cluster._api = api
        return cluster

    async def __aenter__(self) -> Self:
        self._api = await self._exit_stack.enter_async_context(connect(self._kubeconfig, self._context))
        self._api.user_agent = self._user_agent
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    @property
    def api(self) -> client.ApiClient:
        return self._api

    @property
    def host(self) -> str:
        return str(self._api.configuration.host)

    def now(self) -> datetime:
        """Returns the time by the API server's clock, so that nodes and laptops need not agree on the time."""
        return self._server_time + timedelta(seconds=self.clock.monotonic() - self._server_time_read_at)

    async def get(self, path: str, query: Query | None = None, timeout: float | None = REQUEST_SECONDS) -> Document:
        return await self.request("GET", path, query=query, timeout=timeout)

    async def patch(self, path: str, patch: Document | list[Document], content_type: str = "") -> Document:
        """Patches an object. By default a list is sent as a JSON patch, and a mapping as a merge patch."""
        content_type = content_type or f"application/{'json' if isinstance(patch, list) else 'merge'}-patch+json"
        return await self.request("PATCH", path, patch, content_type=content_type)

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Query | None = None,
        content_type: str = "application/json",
        timeout: float | None = REQUEST_SECONDS,
    ) -> Document:
        with self._translating_errors(timeout):
            async with (
                asyncio.timeout(timeout),
                self._request_semaphore,
                await self._send(method, path, query, body, content_type) as response,
            ):
                document: Document = msgspec.json.decode(await response.read())
                return document

    async def pages(self, path: str, query: Query, timeout: float | None = REQUEST_SECONDS) -> AsyncIterator[Document]:
        """Yields a list page by page, so that only one page is in memory. The timeout applies to each page."""
        selectors = {name: value for name, value in query.items() if name.endswith("Selector")}
        while True:
            page = await self.get(path, {**query, "limit": _PAGE_SIZE}, timeout)
            yield page
            token = page["metadata"].get("continue")
            if not token:
                return
            query = {**selectors, "continue": token}

    async def watch(self, path: str, query: Query, version: str) -> AsyncGenerator[tuple[str, Document], None]:
        """Yields each event's type and object, renewing the watch until an error ends it.

        Each renewal, and the start, yields a BOOKMARK at once, to show that the watch has begun.
        """
        while True:
            seconds = random.randint(*_WATCH_SECONDS)
            began = asyncio.get_running_loop().time()
            options = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
            with self._translating_errors(REQUEST_SECONDS):
                async with asyncio.timeout(REQUEST_SECONDS):
                    response = await self._send("GET", path, {**query, **options, "resourceVersion": version})
                async with response:
                    yield "BOOKMARK", {"metadata": {"resourceVersion": version}}
                    async for line in response.content:
                        event = msgspec.json.decode(line)
                        if event["type"] == "ERROR":
                            raise _error_from(event["object"].get("code"), event["object"], path)
                        version = event["object"]["metadata"]["resourceVersion"]
                        yield event["type"], event["object"]
            if asyncio.get_running_loop().time() - began < seconds / 2:  # The caller should back off.
                raise Unavailable("the cluster ended a watch early")

    async def _send(
        self, method: str, path: str, query: Query | None, body: object = None, content_type: str = "application/json"
    ) -> aiohttp.ClientResponse:
        """Returns a successful response. It waits and retries after a 429."""
        backoff = Backoff(2.0, 30.0)
        while True:
            headers = {"Accept": "application/json", "Content-Type": content_type}
            parameters = [(name, value) for name, value in (query or {}).items() if value]
            _, url, headers, _, _ = await self._api.param_serialize(
                method, path, query_params=parameters, header_params=headers, auth_settings=["BearerToken"]
            )
            read_timeout: Any = aiohttp.ClientTimeout(sock_read=_WATCH_SECONDS[1] + REQUEST_SECONDS)
            response: aiohttp.ClientResponse
            response = (await self._api.call_api(method, url, headers, body, _request_timeout=read_timeout)).response
            with contextlib.suppress(KeyError, ValueError):
                self._server_time = parsedate_to_datetime(response.headers["Date"])
                self._server_time_read_at = self.clock.monotonic()
            if response.ok:
                return response
            async with response:
                answer = await response.read()
            if response.status == HTTPStatus.TOO_MANY_REQUESTS:
                if budget := _disruption_budget_in(_status_in(answer)):
                    raise FailedPrecondition(budget)
                retry_after = response.headers.get("Retry-After", "")
                await asyncio.sleep((int(retry_after) if retry_after.isdecimal() else 0) + backoff.next_pause() / 2)
            else:
                raise _error_from(response.status, _status_in(answer), path)

    @contextlib.contextmanager
    def _translating_errors(self, timeout: float | None) -> Iterator[None]:
        host = self.host
        try:
            yield
        except ApiError:
            raise
        except TimeoutError:
            raise DeadlineExceeded(
                f"the cluster at {host} did not answer, or was too busy, for {timeout:g} s"
            ) from None
        except (aiohttp.ClientError, OSError, config.ConfigException) as error:
            raise Unavailable(f"cannot reach the cluster at {host}: {error}") from None
        except (ValueError, KeyError, TypeError):
            raise Unavailable(f"what answers at {host} is not a Kubernetes API server") from None


def _status_in(answer: bytes) -> Document:
    try:
        return msgspec.json.decode(answer, type=Document)
    except msgspec.DecodeError:
        return {}


def _disruption_budget_in(status: Document) -> str:
    """Returns the message of a disruption budget that forbids an eviction. A busy server sends the same code, 429."""
    causes = status.get("details", {}).get("causes", ())
    return next((cause.get("message", "") for cause in causes if cause.get("reason") == "DisruptionBudget"), "")


def _error_from(code: int | None, status: Document, path: str) -> ApiError:
    message = status.get("message") or f"the cluster answered {code}"
    if code == HTTPStatus.NOT_FOUND and not status.get("details", {}).get("name"):
        group, _, plural = path.split("/")[2:5] if path.startswith("/apis/") else ("", "", path)
        advice = "if it is a mirrored kind, apply the file PACKAGE.cluster.yaml that device-codegen wrote"
        if group == "device.nvidia.com":
            advice = "install the chart with agent.enabled=true, or apply what 'device-deploy crds' prints"
        return NotDefined(f"the cluster has no {plural}.{group}; {advice}")
    if code == HTTPStatus.UNAUTHORIZED:
        return NotAuthenticated("the cluster does not accept these credentials")
    if status.get("reason") == "AlreadyExists":
        return AlreadyExists(message)
    if any(cause.get("reason") == "NamespaceTerminating" for cause in status.get("details", {}).get("causes", ())):
        return NamespaceTerminating(message)
    return error_for(code)(message)
