import asyncio
import itertools
import os
import subprocess
import sys
from pathlib import Path

from tests.support.helpers import until

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def environment(**variables):
    """Only what a program needs to start, so that the developer's own settings and kernel log cannot change a test."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "LANG", "TMPDIR") if name in os.environ}
    return kept | {"DEVICE_API_KERNEL_LOG": "false"} | variables


def run(program, *arguments, input=None, cwd=None, **variables):
    command = [BIN / program, *map(str, arguments)]
    return subprocess.run(
        command,
        input=input,
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )


async def run_async(*arguments, **options):
    return await asyncio.to_thread(run, *arguments, **options)


def refusal(done):
    """The one line that a command failed with."""
    assert done.returncode > 0, done.stdout
    assert "Traceback" not in done.stderr
    (line,) = [line for line in done.stderr.splitlines() if " INFO " not in line]
    return line


class Process(subprocess.Popen):
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text()

    async def logs(self, text, times=1):
        def seen():
            ended = self.poll() is not None
            found = self.log.count(text) >= times
            assert found or not ended, self.log
            return found

        await until(seen)

    async def ends(self):
        await until(lambda: self.poll() is not None)
        return self.returncode


class Processes:
    """Starts our commands with every path inside one folder, and kills them at the end."""

    def __init__(self, folder):
        self.folder = folder
        self.socket = folder / "api.sock"
        self.target = f"unix://{self.socket}"
        self.kubelet_socket = folder / "plugins/kubelet.sock"
        self.database = folder / "state.db"
        self._numbers = itertools.count()
        self._started = []

    @property
    def flags(self):
        return [
            f"--bind-address={self.target}",
            f"--kubelet-socket={self.kubelet_socket}",
            f"--datastore-endpoint=sqlite://{self.database}",
            f"--cdi-root={self.folder}/cdi",
        ]

    def start(self, program, *arguments, prefix=(), **variables):
        path = self.folder / f"{next(self._numbers)}.log"
        variables = environment(**{"NVIDIA_DEVICE_API_TARGET": self.target} | variables)
        with path.open("wb") as log:
            command = [*prefix, BIN / program, *map(str, arguments)]
            process = Process(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        process.log_path = path
        self._started.append(process)
        return process

    async def fake(self, *flags, **variables):
        variables = {"DEVICE_API_KERNEL_LOG": "true"} | variables  # Its log is simulated.
        process = self.start("device-fake-server", *self.flags, *flags, **variables)
        await process.logs("export NVIDIA_DEVICE_API_TARGET")
        return process

    async def inject(self, *arguments):
        done = await run_async("device-fake-server", "inject", *arguments, NVIDIA_DEVICE_API_TARGET=self.target)
        assert done.returncode == 0, done.stderr

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
