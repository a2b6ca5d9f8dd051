"""The connection to a cluster: plain JSON over the `kubernetes` package's client. It needs the `kubernetes` extra."""

import asyncio
import contextlib
import os
import random
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec
import yaml
from kubernetes.aio import client, config

from deviceapi.clock import Clock
from deviceapi.errors import AlreadyExists, ApiError, DeadlineExceeded, FailedPrecondition, Invalid, Unavailable
from deviceapi.internal.cluster.http_errors import error_for
from deviceapi.internal.cluster.kubeconfig import current_context, existing, is_in_a_range_with_no_proxy
from deviceapi.internal.runtime.backoff import Backoff

Document = dict[str, Any]
Query = Mapping[str, str]

REQUEST_SECONDS = 30.0
STRATEGIC_MERGE = "application/strategic-merge-patch+json"
_MOST_REQUESTS_AT_ONCE = 64
_PAGE_SIZE = "500"
# The API server ends each watch within these, so a connection that has silently died is noticed soon after.
_WATCH_SECONDS = (120, 240)


class NotDefined(Unavailable):
    """The cluster lacks one of our custom resource definitions."""


class NotAuthenticated(Unavailable):
    """It may pass, since tokens are renewed."""


class _AbortingResponse(aiohttp.ClientResponse):
    """Drops an unfinished answer's connection at once. TLS's goodbye waits on the server, and outlives the session."""

    def close(self) -> None:
        self._abort_if_unfinished()
        super().close()

    def release(self) -> Any:
        self._abort_if_unfinished()
        return super().release()

    def _abort_if_unfinished(self) -> None:
        if self.connection and self.connection.transport:
            self.connection.transport.abort()


@contextlib.asynccontextmanager
async def connect(kubeconfig: str | None = None, context: str | None = None) -> AsyncIterator[client.ApiClient]:
    """The cluster's API: by that file or $KUBECONFIG, else as the pod's service account, else by ~/.kube/config."""
    configuration = client.Configuration()
    # Python 3.13 would refuse the CA of an older cluster, which has no key identifiers. kubectl takes it.
    configuration.disable_strict_ssl_verification = True
    configuration.connection_pool_maxsize = 0  # No limit, since each watch keeps one.
    await _load_credentials(configuration, kubeconfig, context)
    configuration.client_session_kwargs = {
        "response_class": _AbortingResponse,
        "trust_env": not is_in_a_range_with_no_proxy(configuration.host),
    }
    try:
        api = client.ApiClient(configuration)
    except OSError as error:
        raise Invalid(f"cannot load the cluster's certificates: {error}") from None
    async with api:
        yield api


async def _load_credentials(configuration: client.Configuration, kubeconfig: str | None, context: str | None) -> None:
    paths = kubeconfig or os.environ.get("KUBECONFIG")
    try:
        if not (paths or context) and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        else:
            paths = existing(paths or "~/.kube/config")
            await config.load_kube_config(paths, context or current_context(paths), configuration)  # type: ignore[no-untyped-call]
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError, ValueError, AttributeError) as error:
        why = f"{str(error).rstrip('.')}; set KUBECONFIG, or run in a container that has a service account's token"
        raise Invalid(f"cannot tell how to reach the cluster: {why}") from None


class Cluster:
    """Requests and watches, inside `async with`. Every failure is one of `deviceapi.errors`."""

    def __init__(self, kubeconfig: str | None, context: str | None, user_agent: str, clock: Clock) -> None:
        self._choice = (kubeconfig, context)
        self._user_agent = user_agent
        self.clock = clock
        self._turns = asyncio.Semaphore(_MOST_REQUESTS_AT_ONCE)
        self._opened = contextlib.AsyncExitStack()
        self._time_of_day = clock.now()
        self._told_at = clock.monotonic()

    async def __aenter__(self) -> "Cluster":
        self._api = await self._opened.enter_async_context(connect(*self._choice))
        self._api.user_agent = self._user_agent
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    def now(self) -> datetime:
        """By the API server's clock, so that nodes and laptops need not agree on the time."""
        return self._time_of_day + timedelta(seconds=self.clock.monotonic() - self._told_at)

    async def get(self, path: str, query: Query | None = None, timeout: float | None = REQUEST_SECONDS) -> Document:
        return await self.request("GET", path, query=query, timeout=timeout)

    async def patch(self, path: str, patch: Document | list[Document], content_type: str = "") -> Document:
        """A list is a JSON patch, and a mapping a merge patch."""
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
        with self._translated(timeout):
            async with (
                asyncio.timeout(timeout),
                self._turns,
                await self._send(method, path, query, body, content_type) as response,
            ):
                document: Document = msgspec.json.decode(await response.read())
                return document

    async def pages(self, path: str, query: Query, timeout: float | None = REQUEST_SECONDS) -> AsyncIterator[Document]:
        """A list in parts, so that no more than one is in memory. The timeout is for each."""
        selectors = {name: value for name, value in query.items() if name.endswith("Selector")}
        while True:
            page = await self.get(path, {**query, "limit": _PAGE_SIZE}, timeout)
            yield page
            token = page["metadata"].get("continue")
            if not token:
                return
            query = {**selectors, "continue": token}

    async def watch(self, path: str, query: Query, version: str) -> AsyncGenerator[tuple[str, Document], None]:
        """Each event's type and object, until an error. A BOOKMARK shows at once that it is under way."""
        while True:
            seconds = random.randint(*_WATCH_SECONDS)
            began = asyncio.get_running_loop().time()
            options = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
            with self._translated(REQUEST_SECONDS):
                async with asyncio.timeout(REQUEST_SECONDS):
                    response = await self._send("GET", path, {**query, **options, "resourceVersion": version})
                async with response:
                    yield "BOOKMARK", {"metadata": {"resourceVersion": version}}
                    async for line in response.content:
                        event = msgspec.json.decode(line)
                        if event["type"] == "ERROR":
                            raise _refusal(event["object"].get("code"), event["object"], path)
                        version = event["object"]["metadata"]["resourceVersion"]
                        yield event["type"], event["object"]
            if asyncio.get_running_loop().time() - began < seconds / 2:  # Then its caller had better pause.
                raise Unavailable("the cluster ended a watch early")

    async def _send(
        self, method: str, path: str, query: Query | None, body: object = None, content_type: str = "application/json"
    ) -> aiohttp.ClientResponse:
        backoff = Backoff(2.0, 30.0)
        has_reloaded = False
        while True:
            headers = {"Accept": "application/json", "Content-Type": content_type}
            parameters = [(name, value) for name, value in (query or {}).items() if value]
            _, url, headers, _, _ = await self._api.param_serialize(
                method, path, query_params=parameters, header_params=headers, auth_settings=["BearerToken"]
            )
            silence: Any = aiohttp.ClientTimeout(sock_read=_WATCH_SECONDS[1] + REQUEST_SECONDS)
            response: aiohttp.ClientResponse
            response = (await self._api.call_api(method, url, headers, body, _request_timeout=silence)).response
            with contextlib.suppress(KeyError, ValueError):
                self._time_of_day = parsedate_to_datetime(response.headers["Date"])
                self._told_at = self.clock.monotonic()
            if response.ok:
                return response
            async with response:
                answer = await response.read()
            if response.status == HTTPStatus.UNAUTHORIZED and not has_reloaded:
                has_reloaded = await self._reload_credentials()
            elif response.status == HTTPStatus.TOO_MANY_REQUESTS:
                if budget := _disruption_budget_in(_status_in(answer)):
                    raise FailedPrecondition(budget)
                asked = response.headers.get("Retry-After", "")
                await asyncio.sleep((int(asked) if asked.isdecimal() else 0) + backoff.next_pause() / 2)
            else:
                raise _refusal(response.status, _status_in(answer), path)

    async def _reload_credentials(self) -> bool:
        fresh = client.Configuration()
        with contextlib.suppress(Invalid):  # The file may be half written. The refusal then speaks for itself.
            await _load_credentials(fresh, *self._choice)
            if fresh.host == (used := self._api.configuration).host:
                used.api_key = fresh.api_key
                used.refresh_api_key_hook = fresh.refresh_api_key_hook
                if fresh.cert_file:
                    self._api.rest_client.ssl_context.load_cert_chain(fresh.cert_file, fresh.key_file)
        return True

    @contextlib.contextmanager
    def _translated(self, timeout: float | None) -> Iterator[None]:
        host = self._api.configuration.host
        try:
            yield
        except ApiError:
            raise
        except TimeoutError:
            raise DeadlineExceeded(f"the cluster at {host} was silent or too busy for {timeout:g} s") from None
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
    """One that forbids an eviction is told with the same code as a busy server."""
    causes = status.get("details", {}).get("causes", ())
    return next((each.get("message", "") for each in causes if each.get("reason") == "DisruptionBudget"), "")


def _refusal(code: int | None, status: Document, path: str) -> ApiError:
    message = status.get("message") or f"the cluster answered {code}"
    if code == HTTPStatus.NOT_FOUND and not status.get("details", {}).get("name"):
        group, _, plural = path.split("/")[2:5] if path.startswith("/apis/") else ("", "", path)
        return NotDefined(
            f"the cluster has no {plural}.{group}; install the chart with agent.enabled=true, "
            "or apply what 'device-deploy crds' prints"
        )
    if code == HTTPStatus.UNAUTHORIZED:
        return NotAuthenticated("the cluster does not accept these credentials")
    return (AlreadyExists if status.get("reason") == "AlreadyExists" else error_for(code))(message)
