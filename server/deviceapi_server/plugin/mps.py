"""The plugin's side of MPS sharing. The control daemon runs beside us, and owns the folders named here."""

import asyncio
import logging
import os
import subprocess

from deviceapi.wire.device_plugin_v1beta1 import Grant
from deviceapi_server.config.settings import Settings

log = logging.getLogger(__name__)

_CONTROL = "nvidia-cuda-mps-control"
_RETRY_SECONDS = 1.0
_ANSWER_SECONDS = 10.0


def grant(grant: Grant, settings: Settings, resource: str) -> None:
    grant.envs["CUDA_MPS_PIPE_DIRECTORY"] = pipe = f"/mps/{resource}/pipe"
    grant.mounts.add(container_path=pipe, host_path=f"{settings.mps_root}/{resource}/pipe")
    grant.mounts.add(container_path="/dev/shm", host_path=f"{settings.mps_root}/shm")


async def wait_for_daemon(resource: str) -> None:
    """A container that starts without the daemon would have the whole GPU to itself."""
    reported = ""
    while problem := await _ask_daemon(resource):
        if problem != reported:
            log.warning("%s is not offered until its MPS control daemon answers: %s", resource, reported := problem)
        await asyncio.sleep(_RETRY_SECONDS)


async def _ask_daemon(resource: str) -> str:
    folders = {"CUDA_MPS_PIPE_DIRECTORY": f"/mps/{resource}/pipe", "CUDA_MPS_LOG_DIRECTORY": f"/mps/{resource}/log"}
    try:
        # Not asyncio's subprocess: uvloop's forks, and gRPC is active. The standard one uses vfork.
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
            control.communicate, b"get_default_active_thread_percentage", _ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"{_CONTROL} gave no answer in {_ANSWER_SECONDS:g} s"
    finally:
        control.kill()
    return f"{_CONTROL} says {output.decode(errors='replace').strip()!r}" if control.returncode else ""
