"""The device plugin's side of MPS sharing. The control daemon runs separately, and owns the folders named here."""

import asyncio
import logging
import os
import subprocess

from deviceapi.errors import FailedPrecondition
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.wire.device_plugin_v1beta1 import Grant
from deviceapi_server.config.settings import Settings

log = logging.getLogger(__name__)

_CONTROL = "nvidia-cuda-mps-control"
_RETRY_SECONDS = 1.0
_PROBE_SECONDS = 10.0
_SHUTDOWN_SECONDS = 10.0


class _NoAnswer(Exception):
    """The control daemon cannot be reached."""


def grant(grant: Grant, settings: Settings, resource: str) -> None:
    pipe = f"/mps/{resource}/pipe"
    grant.envs["CUDA_MPS_PIPE_DIRECTORY"] = pipe
    grant.mounts.add(container_path=pipe, host_path=f"{settings.mps_root}/{resource}/pipe")
    grant.mounts.add(container_path="/dev/shm", host_path=f"{settings.mps_root}/shm")


async def wait_for_daemon(resource: str) -> None:
    """Returns once the resource's daemon answers. A container that started earlier would get the whole GPU."""
    warnings = LogOnce(log)
    while problem := await _probe_daemon(resource):
        warnings.update([f"{resource} is not offered until its MPS control daemon answers: {problem}"])
        await asyncio.sleep(_RETRY_SECONDS)


async def stop_idle_servers(resource: str) -> None:
    """Ends the resource's MPS servers. Raises `FailedPrecondition` if one has a client, or does not end.

    The control daemon stays, so no client can ever get a whole GPU.
    """
    try:
        for server in await _list_processes(resource, "get_server_list"):
            if clients := await _list_processes(resource, f"get_client_list {server}"):
                raise FailedPrecondition(f"the MPS server of {resource} still serves process {', '.join(clients)}")
            await _send(resource, f"shutdown_server {server}")
        async with asyncio.timeout(_SHUTDOWN_SECONDS):
            while await _list_processes(resource, "get_server_list"):  # noqa: ASYNC110 (it is not our child)
                await asyncio.sleep(0.2)
    except TimeoutError:
        raise FailedPrecondition(f"the MPS server of {resource} has not ended in {_SHUTDOWN_SECONDS:g} s") from None
    except _NoAnswer as error:  # A daemon that is down must not keep the GPU from its reset.
        log.warning("Cannot stop the MPS servers of %s: %s", resource, error)


async def _list_processes(resource: str, command: str) -> list[str]:
    lines = map(str.strip, (await _send(resource, command)).splitlines())
    return [line for line in lines if line.isdecimal()]


async def _probe_daemon(resource: str) -> str:
    """Sends the daemon a harmless command. Returns what went wrong, or an empty string."""
    try:
        await _send(resource, "get_default_active_thread_percentage")
    except _NoAnswer as error:
        return str(error)
    return ""


async def _send(resource: str, command: str) -> str:
    """Sends the daemon a command, and returns its answer."""
    folders = {"CUDA_MPS_PIPE_DIRECTORY": f"/mps/{resource}/pipe", "CUDA_MPS_LOG_DIRECTORY": f"/mps/{resource}/log"}
    try:
        # uvloop's subprocesses fork, which is unsafe while gRPC is active. The standard library's use vfork.
        control = subprocess.Popen(  # noqa: ASYNC220
            [_CONTROL],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | folders,
        )
    except OSError as error:
        raise _NoAnswer(f"cannot run {_CONTROL}: {error.strerror}") from None
    try:
        output, _ = await asyncio.to_thread(control.communicate, command.encode(), _PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise _NoAnswer(f"{_CONTROL} gave no answer in {_PROBE_SECONDS:g} s") from None
    finally:
        control.kill()
    answer = output.decode(errors="replace").strip()
    if control.returncode:
        raise _NoAnswer(f"{_CONTROL} says {answer!r}")
    return answer
