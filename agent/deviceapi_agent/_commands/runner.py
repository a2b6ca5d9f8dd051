"""Runs shell commands in the background, and keeps their outcomes in files so that a restarted agent can read them."""

import asyncio
import contextlib
import fcntl
import os
import signal
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from deviceapi.v1alpha1 import Gpu

# Only this shell has the state file open, so the file's lock ends with it, whatever the command leaves running.
# `timeout` leads a process group, whose id the inner shell writes first.
_WRAPPER = """sh -c 'echo "started:$$"; exec timeout --signal=KILL "$1" sh -c "$2" >&2' sh "$1" "$2"; echo $?"""
POLL_SECONDS = 1.0
"""How often to ask for an outcome. An earlier agent's child sends this one no signal when it ends."""
KILLED = 128 + signal.SIGKILL
"""The exit code of a command that ran out of time, or that something else killed."""
_OUTPUT_LENGTH = 200
_TAIL_BYTES = 4096
# A client such as dcgmi needs a moment to have its server stop the work.
_TERM_SECONDS = 5.0
_KILL_SECONDS = 2.0
_STOP_POLL_SECONDS = 0.02


class Outcome(NamedTuple):
    """What has become of a command."""

    is_running: bool = False
    has_started: bool = True
    code: int | None = None
    """The exit code. It is None if the command was killed along with its agent."""
    output: str = ""
    ended: datetime | None = None
    last_line: str = ""

    def describe(self) -> str:
        how = "ran out of time, or was killed" if self.code == KILLED else f"ended with {self.code}"
        return f"{how}: {self.output}" if self.output else how


class CommandRunner:
    """Starts commands for a GPU, and reports on them by their ids."""

    def __init__(self) -> None:
        self._children: dict[str, int] = {}

    def prepare(self) -> str:
        """Returns a new id. Store it before `start`, so that a later agent can tell if the command never started."""
        id = uuid.uuid4().hex
        for path in _files(id):
            path.touch(0o600, exist_ok=False)
        return id

    def start(self, id: str, command: str, gpu: Gpu, seconds: float) -> None:
        variables = {
            "GPU_UUID": gpu.spec.uuid,
            "GPU_INDEX": str(gpu.status.hardware.index),
            "CUDA_VISIBLE_DEVICES": gpu.spec.uuid,
        }
        state_path, output_path = _files(id)
        with state_path.open("a") as state, output_path.open("a") as output:
            fcntl.flock(state, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                self._children[id] = os.posix_spawn(
                    "/bin/sh",
                    ["sh", "-c", _WRAPPER, "sh", str(seconds), command],
                    os.environ | variables,
                    file_actions=[(os.POSIX_SPAWN_DUP2, state.fileno(), 1), (os.POSIX_SPAWN_DUP2, output.fileno(), 2)],
                    setsid=True,
                    setsigdef=[signal.SIGPIPE],
                )
            except OSError as error:
                output.write(str(error))
                state.write("started\n126\n")

    def outcome(self, id: str) -> Outcome:
        state_path, output_path = _files(id)
        try:
            with state_path.open() as state, output_path.open("rb") as output:
                fcntl.flock(state, fcntl.LOCK_SH | fcntl.LOCK_NB)
                words = state.read().split()
                ended = datetime.fromtimestamp(state_path.stat().st_mtime, UTC)
                output.seek(max(output_path.stat().st_size - _TAIL_BYTES, 0))
                tail = output.read().decode(errors="replace").strip()
        except BlockingIOError:
            return Outcome(is_running=True)
        except FileNotFoundError:
            return Outcome()
        return Outcome(
            has_started=bool(words),
            code=int(words[1]) if len(words) > 1 else None,
            output=" ".join(tail.split())[-_OUTPUT_LENGTH:],
            ended=ended,
            last_line=tail.rpartition("\n")[2],
        )

    async def stop(self, id: str) -> None:
        """Sends the command's processes SIGTERM, and then SIGKILL. One that is stuck in the driver outlives both."""
        if not (group := await self._process_group(id)):
            return
        for number, seconds in ((signal.SIGTERM, _TERM_SECONDS), (signal.SIGKILL, _KILL_SECONDS)):
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                os.killpg(group, number)
                async with asyncio.timeout(seconds):
                    while number == signal.SIGTERM or self.outcome(id).is_running:
                        await asyncio.sleep(_STOP_POLL_SECONDS)
                        os.killpg(group, 0)

    async def _process_group(self, id: str) -> int:
        """Waits for a command that has only just been started. Returns 0 for one that has ended."""
        while self.outcome(id).is_running:
            with contextlib.suppress(ValueError, ProcessLookupError):
                leader = int(_files(id)[0].read_text().partition("\n")[0].removeprefix("started:"))
                if os.getpgid(leader) == leader:
                    return leader
            await asyncio.sleep(_STOP_POLL_SECONDS)
        return 0

    def forget(self, id: str) -> None:
        """Reaps a command that has ended, and removes its files."""
        if child := self._children.pop(id, None):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)
        for path in _files(id):
            path.unlink(missing_ok=True)


def _files(id: str) -> tuple[Path, Path]:
    folder = Path(tempfile.gettempdir())
    return folder / f"device-agent-{id}.state", folder / f"device-agent-{id}.output"
