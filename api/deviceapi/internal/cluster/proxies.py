"""Chooses the proxy for a cluster as Go's HTTP client does, and connects through a SOCKS5 one."""

import asyncio
import contextlib
import os
from ipaddress import ip_address, ip_network
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from python_socks import ProxyError, ProxyType
from python_socks.async_.asyncio import Proxy
from yarl import URL

from deviceapi.internal.cluster.kubeconfig import ClusterEntry, LoginError

_SOCKS_PORT = 1080


def proxy_for(cluster: ClusterEntry) -> URL | None:
    """Returns `proxy-url`, or else the environment's proxy, unless the server is on loopback or in $NO_PROXY."""
    if cluster.proxy_url:
        return _parse("proxy-url", cluster.proxy_url)
    server = URL(cluster.server)
    name = f"{server.scheme.upper()}_PROXY"
    proxy = _variable(name)
    exemptions = ["localhost", "127.0.0.0/8", "::1", *_variable("NO_PROXY").lower().split(",")]
    if not proxy or any(_matches(entry.strip(), server) for entry in exemptions):
        return None
    return _parse(f"${name}", proxy if "://" in proxy else f"http://{proxy}")


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _parse(name: str, text: str) -> URL:
    with contextlib.suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https", "socks5", "socks5h") and url.host:
            return url
    raise LoginError(f"{name} must be an http://, https:// or socks5:// URL")


def _matches(entry: str, server: URL) -> bool:
    """Returns whether an entry of $NO_PROXY covers the server: `*`, an address, a range, or a domain and below."""
    host = server.raw_host or ""
    entry = entry.removesuffix(f":{server.port}")
    with contextlib.suppress(ValueError):
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return entry in ("*", host) or (bool(entry) and host.endswith(f".{entry}"))


class SocksConnector(aiohttp.BaseConnector):
    """Connects through a SOCKS5 proxy, which also resolves the server's name.

    The connector of aiohttp-socks ignores `server_hostname`, and so would ignore a kubeconfig's `tls-server-name`.
    """

    def __init__(self, proxy: URL) -> None:
        super().__init__(limit=0)
        self._proxy = proxy

    async def _create_connection(self, req: aiohttp.ClientRequest, traces: Any, timeout: Any) -> ResponseHandler:
        url = self._proxy
        proxy = Proxy(ProxyType.SOCKS5, url.raw_host or "", url.port or _SOCKS_PORT, url.user, url.password, rdns=True)
        try:
            tunnel = await proxy.connect(req.host, req.port or 0)
        except (ProxyError, OSError) as error:
            raise aiohttp.ClientConnectionError(f"the SOCKS proxy at {url.host} failed: {error}") from None
        tls: dict[str, Any] = {"ssl": req.ssl, "server_hostname": req.server_hostname or req.host}
        try:
            _, protocol = await asyncio.get_running_loop().create_connection(
                self._factory, sock=tunnel, **(tls if req.is_ssl() else {})
            )
        except OSError as error:
            raise aiohttp.ClientConnectorError(req.connection_key, error) from error
        return protocol
