"""Opens a `kubernetes.aio` client that logs in as kubectl does. It needs the `kubernetes` extra."""

import asyncio
import contextlib
import functools
import ssl
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from kubernetes.aio import client

from deviceapi.errors import Invalid
from deviceapi.internal.cluster import sandbox
from deviceapi.internal.cluster.authenticator import Authenticator
from deviceapi.internal.cluster.credentials import load_credentials
from deviceapi.internal.cluster.kubeconfig import ClusterEntry, Login, LoginError, find_login
from deviceapi.internal.cluster.proxies import SocksConnector, proxy_for
from deviceapi.internal.cluster.write_trace import write_trace


class _AbortingResponse(aiohttp.ClientResponse):
    """A response that aborts its connection if it is closed before its end.

    A graceful TLS shutdown would wait for the server, and would outlive the session.
    """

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
    """Opens a `kubernetes.aio` client for the cluster, which renews its credentials for as long as it is open.

    It logs in with `kubeconfig` or $KUBECONFIG, else as the pod's service account, else with ~/.kube/config.
    While a fake is open, it reaches only a `FakeCluster`, or one named with `deviceapi_fake.allow_cluster`.
    """
    login = await asyncio.to_thread(_find_allowed_login, kubeconfig, context)
    try:
        proxy = proxy_for(login.cluster)
        credentials = await load_credentials(login)
        authenticator = Authenticator(login, credentials)
    except LoginError as error:
        raise Invalid(f"cannot log in to the cluster at {login.cluster.server}: {str(error).strip()}") from None
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(authenticator.aclose)
        # With `trust_env`, aiohttp would log in by ~/.netrc, and choose proxies by other rules than kubectl's.
        session = {"middlewares": [authenticator], "response_class": _AbortingResponse, "trust_env": False}
        if proxy and proxy.scheme.startswith("socks"):
            session["connector"] = await stack.enter_async_context(SocksConnector(proxy))
        else:
            session["proxy"] = proxy
        if login.cluster.disable_compression:
            session["skip_auto_headers"] = ["Accept-Encoding"]
        api = await asyncio.to_thread(_new_client, login.cluster, credentials.tls, session)
        yield await stack.enter_async_context(api)


def _find_allowed_login(kubeconfig: str | None, context: str | None) -> Login:
    try:
        login = find_login(kubeconfig, context)
    except LoginError as error:
        problem = f"cannot tell how to reach the cluster: {error}"
        if kubeconfig:
            raise Invalid(f"{problem}; check --kubeconfig or $KUBECONFIG") from None
        if sandbox.allowed_servers is not None:
            raise sandbox.ClusterRefused(f"{problem}; {sandbox.ADVICE}") from None
        raise Invalid(f"{problem}; set KUBECONFIG, or run in a container that has a service account's token") from None
    sandbox.check(login.cluster.server)  # This comes before any credential plugin runs.
    return login


def _new_client(cluster: ClusterEntry, tls: ssl.SSLContext, session: dict[str, Any]) -> client.ApiClient:
    """Everything is in the configuration, so a client that is made from it, such as a `WsApiClient`, logs in too."""
    configuration = client.Configuration(
        host=cluster.server,
        # Given no CA, each client would load all the system's, into a TLS context that the `Authenticator` replaces.
        ca_cert_data=_first_authority(tls) or _first_system_authority(),
        connection_pool_maxsize=0,  # This means no limit, since each watch occupies a connection.
        client_session_kwargs=session,
        trace_configs=[write_trace()],
    )
    return client.ApiClient(configuration)


def _first_authority(tls: ssl.SSLContext) -> bytes:
    return b"".join(tls.get_ca_certs(binary_form=True)[:1])


@functools.cache
def _first_system_authority() -> bytes:
    return _first_authority(ssl.create_default_context())
