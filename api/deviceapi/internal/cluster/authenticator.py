"""Adds credentials to each request of a connection, and renews them for as long as it stays open."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from http import HTTPStatus

import aiohttp
import msgspec
from yarl import URL

from deviceapi.internal.cluster import credentials, sandbox
from deviceapi.internal.cluster.credentials import Credentials, load_credentials, plugin_of
from deviceapi.internal.cluster.kubeconfig import Login, LoginError, find_login

log = logging.getLogger("deviceapi_client")

_IMPERSONATION = ("as_user", "as_uid", "as_groups", "as_user_extra")


class Authenticator:
    """An aiohttp middleware. It renews credentials when they expire, and tries once more after a 401.

    A renewal that fails raises `aiohttp.ClientError`, which callers retry as they do any failure to reach the server.
    """

    def __init__(self, login: Login, first: Credentials) -> None:
        self._login = login
        self._server = URL(login.cluster.server)
        self._credentials = first
        self._renewal: asyncio.Task[None] | None = None

    async def __call__(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        sandbox.check(self._login.cluster.server)
        if _address(request.url) != _address(self._server):
            raise aiohttp.ClientError(f"its server redirects to {request.url.origin()}, which gets no credentials")
        if self._credentials.expires_at <= time.time():
            await self._renew(was_rejected=False)
        request.server_hostname = self._login.cluster.tls_server_name or None
        callers_headers = request.headers.copy()
        used = self._credentials
        response = await send(_signed(request, used))
        if response.status != HTTPStatus.UNAUTHORIZED or "Authorization" in callers_headers:
            return response
        await response.read()  # This frees the connection, and keeps the answer for the caller.
        if self._credentials is used:  # Otherwise another request has already renewed them.
            await self._renew(was_rejected=True)
        if self._credentials == used:
            return response
        request.headers = callers_headers
        return await send(_signed(request, self._credentials))

    async def aclose(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])

    async def _renew(self, *, was_rejected: bool) -> None:
        """Waits for the one renewal that all requests share. It outlasts their timeouts, as a sign-in must."""
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._load(was_rejected), name="renew credentials")
            # Every request may have given up by the time that it fails, and asyncio would log that as a crash.
            self._renewal.add_done_callback(lambda task: task.cancelled() or task.exception())
        renewal = self._renewal
        await asyncio.wait([renewal])
        if renewal.cancelled():
            raise aiohttp.ClientConnectionError("the connection is closed")
        renewal.result()

    async def _load(self, was_rejected: bool) -> None:
        if was_rejected and self._login.kubeconfig:
            await self._reread_kubeconfig()
        try:
            self._credentials = await load_credentials(self._login)
        except LoginError as error:
            if was_rejected or plugin_of(self._login.user):
                raise aiohttp.ClientError(f"cannot renew the credentials: {error}") from None
            # A file may be in the middle of its rotation, and what it held before is usually still good.
            log.warning("Keeping the last credentials for the cluster: %s", error)
            next_try = time.time() + credentials.REREAD_SECONDS
            self._credentials = dataclasses.replace(self._credentials, expires_at=next_try)

    async def _reread_kubeconfig(self) -> None:
        """Picks up the credentials of a new sign-in that was saved to the same context, and nothing else.

        It takes none that are meant for another server, or for impersonating someone else.
        """
        old = self._login
        with contextlib.suppress(LoginError):  # The file may be half written.
            login = await asyncio.to_thread(find_login, old.kubeconfig, old.context)
            if login.cluster.server == old.cluster.server and login.user.as_user in ("", old.user.as_user):
                impersonation = {name: getattr(old.user, name) for name in _IMPERSONATION}
                self._login = old._replace(user=msgspec.structs.replace(login.user, **impersonation))


def _address(url: URL) -> tuple[bool, str | None, int | None]:
    return url.scheme in ("https", "wss"), url.raw_host, url.port


def _signed(request: aiohttp.ClientRequest, signature: Credentials) -> aiohttp.ClientRequest:
    """Adds the headers that the caller has not set itself, and the TLS context."""
    request.headers.extend([(name, value) for name, value in signature.headers if name not in request.headers])
    # aiohttp has no setter for this. It pools connections by context, so a new certificate gets new connections.
    request._ssl = signature.tls  # noqa: SLF001
    return request
