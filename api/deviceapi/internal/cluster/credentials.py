"""Turns a login into the headers and the TLS context of its requests, as client-go's `transport` does."""

import asyncio
import base64
import contextlib
import ctypes
import functools
import math
import os
import ssl
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from deviceapi.internal.cluster.exec_plugin import PluginStatus, run_plugin
from deviceapi.internal.cluster.kubeconfig import AuthProvider, ExecConfig, Login, LoginError, UserEntry
from deviceapi.internal.runtime.text import quote

# Token and certificate files are read again after this long, since the kubelet and others rotate them.
REREAD_SECONDS = 60.0
_MFD_CLOEXEC = 1


@dataclass(frozen=True)
class Credentials:
    headers: list[tuple[str, str]] = field(repr=False)
    tls: ssl.SSLContext
    """It stays the same object while the certificates stay the same, so that connections are reused."""
    expires_at: float = field(compare=False)
    """In seconds since the epoch."""


class _Pem(NamedTuple):
    """A certificate or a key. Even that of a file has its content, so that a rotation makes a new TLS context."""

    content: bytes
    path: str = ""


async def load_credentials(login: Login) -> Credentials:
    """Reads the login's files, or runs its plugin, without blocking the event loop."""
    cluster = login.cluster
    authority = await asyncio.to_thread(
        _pem, "certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data
    )
    plugin = plugin_of(login.user)
    status = await run_plugin(plugin, cluster, authority) if plugin else None
    return await asyncio.to_thread(_assemble, login, authority, status)


def plugin_of(user: UserEntry) -> ExecConfig | None:
    """Returns the plugin to run. kubectl runs none for a user that has other credentials too."""
    has_others = user.token or user.token_file or user.username or _has_certificate(user)
    return None if has_others else user.exec


def _has_certificate(user: UserEntry) -> bool:
    return bool(user.client_certificate or user.client_certificate_data)


def _assemble(login: Login, authority: bytes, status: PluginStatus | None) -> Credentials:
    user = login.user
    certificate_and_key = None
    if status:
        authorization = status.token and _bearer("exec's token", status.token)
        if status.client_certificate_data and status.client_key_data:
            certificate_and_key = _Pem(status.client_certificate_data.encode()), _Pem(status.client_key_data.encode())
        expires_at = status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf
    else:
        authorization = _authorization(user)
        if _has_certificate(user):
            certificate = _pem("client-certificate", user.client_certificate, user.client_certificate_data)
            key = _pem("client-key", user.client_key, user.client_key_data)
            certificate_and_key = _Pem(certificate, user.client_certificate), _Pem(key, user.client_key)
        expires_at = time.time() + REREAD_SECONDS
    headers = _impersonation(user)
    if authorization:
        headers.append(("Authorization", authorization))
    verify = login.cluster.server.startswith("https:") and not login.cluster.insecure_skip_tls_verify
    return Credentials(headers, _tls_context(verify, authority, certificate_and_key), expires_at)


def _authorization(user: UserEntry) -> str:
    if user.token_file:
        try:
            return _bearer("tokenFile", _read("tokenFile", user.token_file).decode(errors="replace"))
        except LoginError:
            if not user.token:
                raise
    if user.token:
        return _bearer("token", user.token)
    if user.username:
        return f"Basic {base64.b64encode(f'{user.username}:{user.password}'.encode()).decode()}"
    return _bearer("auth-provider's id-token", _id_token(user.auth_provider)) if user.auth_provider else ""


def _bearer(name: str, token: str) -> str:
    return f"Bearer {_header_value(name, token.strip())}"


def _header_value(name: str, value: str) -> str:
    if not value.isprintable():
        raise LoginError(f"{name} has a line break or another character that cannot be sent")
    return value


def _id_token(provider: AuthProvider) -> str:
    """Returns the token that kubectl last saved. Refreshing it is left to kubectl, which then rewrites the file."""
    if provider.name != "oidc":
        raise LoginError(f"auth-provider {quote(provider.name)} is gone from kubectl too; use an exec plugin")
    token = provider.config.get("id-token", "")
    try:
        claims = msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        if claims["exp"] > time.time():
            return token
    except (LookupError, TypeError, ValueError):
        pass
    raise LoginError(
        "auth-provider has no valid id-token; run a kubectl command to refresh it, or use an exec plugin instead"
    )


def _impersonation(user: UserEntry) -> list[tuple[str, str]]:
    headers = []
    if user.as_user:
        headers.append(("Impersonate-User", _header_value("as", user.as_user)))
    if user.as_uid:
        headers.append(("Impersonate-Uid", _header_value("as-uid", user.as_uid)))
    headers += [("Impersonate-Group", _header_value("as-groups", group)) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        name = f"Impersonate-Extra-{urllib.parse.quote(key, safe='')}"
        headers += [(name, _header_value("as-user-extra", value)) for value in values]
    return headers


def _pem(name: str, path: str, data: str) -> bytes:
    """Returns the content of a field that names a file, or of its `-data` twin. It is empty if neither is given."""
    if path:
        return _read(name, path)
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise LoginError(f"{name}-data is not base64") from None


def _read(name: str, path: str) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise LoginError(f"cannot read {name} {path}: {error.strerror}") from None
    if not content.strip():
        raise LoginError(f"{name} {path} is empty")
    return content


@functools.lru_cache(maxsize=32)
def _tls_context(verify: bool, authority: bytes, certificate_and_key: tuple[_Pem, _Pem] | None) -> ssl.SSLContext:
    # Python 3.13's default context would refuse an older cluster's CA, which has no key identifiers. Go takes it.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Go also trusts an intermediate CA without its root.
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif authority:
        try:
            context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
        except (ssl.SSLError, ValueError):
            raise LoginError("certificate-authority, or its -data, holds no PEM certificate") from None
    else:
        context.load_default_certs()
    if certificate_and_key:
        certificate, key = certificate_and_key
        try:
            with _as_file(certificate) as certificate_path, _as_file(key) as key_path:
                # Without a password, OpenSSL would prompt for one.
                context.load_cert_chain(certificate_path, key_path, password="")
        except OSError as error:
            raise LoginError(
                f"client-certificate and client-key, or those of exec, are no unencrypted PEM pair: {error}"
            ) from None
    return context


@contextlib.contextmanager
def _as_file(pem: _Pem) -> Iterator[str]:
    """Yields a path, since `ssl` loads a key only from one. Inline data goes to a file in memory, never to a disk."""
    if pem.path:
        yield pem.path
        return
    # conda's builds of Python lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"pem", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb", buffering=0) as file:
        file.write(pem.content)
        yield f"/proc/self/fd/{descriptor}"
