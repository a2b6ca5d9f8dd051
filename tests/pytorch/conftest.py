import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from deviceapi_fake import FakePod, FakeServer

BIN = Path(sys.executable).parent


class Job:
    """One torchrun for each pod, under device-job, with two ranks each."""

    def __init__(self, pods, folder, stack):
        self.pods, self.folder, self.stack = pods, folder, stack
        self.launchers = []

    def start(self, script, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        for number, pod in enumerate(self.pods):
            command = [BIN / "device-job", BIN / "torchrun", f"--nnodes={len(self.pods)}", f"--node-rank={number}"]
            command += ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", script, self.folder]
            environment = pod.environment | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
            log = self.stack.enter_context((self.folder / f"{number}.log").open("w"))
            launcher = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self.stack.enter_context(launcher)
            self.stack.callback(launcher.terminate)
            self.launchers.append(launcher)

    @property
    def log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log")))

    def wait_for(self, text):
        while text not in self.log:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = self.launchers[0].wait(0.1)
                assert text in self.log, f"it exited with {code}:\n{self.log}"

    def codes(self):
        return [launcher.wait() for launcher in self.launchers]


@pytest.fixture
def job(tmp_path):
    pytest.importorskip("torch")
    with contextlib.ExitStack() as stack:
        pods = [stack.enter_context(FakePod(2, server=FakeServer(gpus=2))) for _ in range(2)]
        yield Job(pods, tmp_path, stack)
