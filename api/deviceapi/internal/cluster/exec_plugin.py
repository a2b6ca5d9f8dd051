"""Runs a kubeconfig's credential plugin, by client-go's `ExecCredential` protocol."""

import asyncio
import base64
import os
import shutil
import subprocess
from datetime import datetime
from typing import Annotated, Any

import msgspec

from deviceapi.internal.cluster.kubeconfig import ClusterEntry, ExecConfig, LoginError

# A person may be signing in with a device code, and those last up to this long.
_TIMEOUT_SECONDS = 15 * 60
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"
_STDIN = 0


class PluginStatus(msgspec.Struct, rename="camel"):
    """What a plugin answers: a token, a certificate with its key, or both."""

    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    status: PluginStatus
    api_version: str = ""


async def run_plugin(plugin: ExecConfig, cluster: ClusterEntry, authority: bytes) -> PluginStatus:
    """Runs the plugin in our own working folder. It shares our standard error, where it may ask the user to sign in."""
    interactive = plugin.interactive_mode != "Never" and os.isatty(_STDIN)
    if plugin.interactive_mode == "Always" and not interactive:
        raise LoginError("exec.interactiveMode is Always, but standard input is not a terminal")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster, authority)
    request = {"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}
    variables = {variable.name: variable.value for variable in plugin.env}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    return _status_in(await _output_of(plugin, variables, interactive), plugin)


def _cluster_info(cluster: ClusterEntry, authority: bytes) -> dict[str, Any]:
    optional = {
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    config = next((each.extension for each in cluster.extensions if each.name == _CLUSTER_EXTENSION), None)
    return {"server": cluster.server, "config": config} | {name: value for name, value in optional.items() if value}


async def _output_of(plugin: ExecConfig, variables: dict[str, str], interactive: bool) -> bytes:
    program = shutil.which(plugin.command)  # As for kubectl, our own $PATH counts, and not one in `env`.
    if program is None:
        raise LoginError(f"exec.command {plugin.command} is not installed, or not executable. {plugin.install_hint}")
    try:
        process = await asyncio.create_subprocess_exec(
            program,
            *plugin.args,
            env=os.environ | variables,
            stdin=_STDIN if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        raise LoginError(f"exec.command {plugin.command} cannot start: {error}") from None
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _TIMEOUT_SECONDS)
    except TimeoutError:
        raise LoginError(f"exec.command {plugin.command} gave no answer in {_TIMEOUT_SECONDS} s") from None
    finally:
        # This kills a plugin that still runs. `kill` and `wait` would hang while a child of it holds the pipe open.
        process._transport.close()  # type: ignore[attr-defined]  # noqa: SLF001
        await process.wait()
    if process.returncode:
        raise LoginError(f"exec.command {plugin.command} failed with exit code {process.returncode}")
    return output


def _status_in(output: bytes, plugin: ExecConfig) -> PluginStatus:
    try:
        credential = msgspec.json.decode(output, type=_ExecCredential)
    except ValueError as error:
        raise LoginError(f"exec.command {plugin.command} printed no ExecCredential: {error}") from None
    status = credential.status
    if credential.api_version not in ("", plugin.api_version):
        raise LoginError(f"exec.apiVersion is {plugin.api_version}, but the plugin answered {credential.api_version}")
    if bool(status.client_certificate_data) != bool(status.client_key_data):
        raise LoginError(f"exec.command {plugin.command} gave only one of a certificate and its key")
    if not (status.token or status.client_certificate_data):
        raise LoginError(f"exec.command {plugin.command} gave neither a token nor a certificate")
    return status
