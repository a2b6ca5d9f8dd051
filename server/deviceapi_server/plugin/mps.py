"""The device plugin's side of MPS sharing. The control daemon runs separately, and owns the folders named here."""

import asyncio
import logging
import os
import subprocess

from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.wire.device_plugin_v1beta1 import Grant
from deviceapi_server.config.settings import Settings

log = logging.getLogger(__name__)

_CONTROL = "nvidia-cuda-mps-control"
_RETRY_SECONDS = 1.0
_PROBE_SECONDS = 10.0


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


async def _probe_daemon(resource: str) -> str:
    """Sends the daemon a harmless command. Returns what went wrong, or an empty string."""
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
        return f"cannot run {_CONTROL}: {error.strerror}"
    try:
        output, _ = await asyncio.to_thread(
            control.communicate, b"get_default_active_thread_percentage", _PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"{_CONTROL} gave no answer in {_PROBE_SECONDS:g} s"
    finally:
        control.kill()
    return f"{_CONTROL} says {output.decode(errors='replace').strip()!r}" if control.returncode else ""
