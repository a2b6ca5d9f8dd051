"""`device-job`, which runs a job's launcher and says in its exit code whether the hardware was at fault."""

import argparse
import contextlib
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Sequence

from deviceapi.errors import ApiError
from deviceapi.internal.runtime.text import printable
from deviceapi_client.job._exit import HARDWARE_EXIT_CODE, VERDICT_VARIABLE
from deviceapi_client.job._pod import this_pod
from deviceapi_client.job._problems import Problem

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# A CUDA call can fail a moment before the server has heard of the fault.
_FAULT_SECONDS = 2.0
_CANNOT_RUN = 127
_KILLED_BY_SIGNAL = 128


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="device-job",
        description=f"Runs a command, such as torchrun. If that fails because of a GPU, it exits with "
        f"{HARDWARE_EXIT_CODE}, and otherwise with the command's own code.",
    )
    parser.add_argument("command", metavar="COMMAND")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the command's arguments")
    command = sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:]
    parser.parse_args(command[:1])  # It would drop a `--` from the command's own arguments.
    sys.exit(_supervise(command))


def _supervise(command: Sequence[str]) -> int:
    with os.fdopen(os.memfd_create("verdict"), "rb") as verdict:
        try:
            code = _run(command, f"/proc/{os.getpid()}/fd/{verdict.fileno()}")
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}")
            return _CANNOT_RUN
        if code and (cause := verdict.readline().decode(errors="replace").strip() or _own_fault()):
            _say(f"the job failed with {code}, and its hardware is at fault: {cause}")
            return HARDWARE_EXIT_CODE
    return code


def _run(command: Sequence[str], verdict_path: str) -> int:
    """Returns the exit code as a shell would."""
    with subprocess.Popen(command, env=os.environ | {VERDICT_VARIABLE: verdict_path}) as child:
        for number in _FORWARDED:
            signal.signal(number, lambda number, _: child.send_signal(number))
        if sys.stdin and sys.stdin.isatty():  # A terminal sends Ctrl-C to the child by itself.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    return child.returncode if child.returncode >= 0 else _KILLED_BY_SIGNAL - child.returncode


def _own_fault() -> str:
    """Asks the server, since a job with no guard, or one that died at once, has left no verdict."""
    problems = queue.SimpleQueue[Problem]()
    with contextlib.suppress(ApiError, queue.Empty), this_pod().on_unhealthy(problems.put):
        return str(problems.get(timeout=_FAULT_SECONDS))
    return ""


def _say(text: str) -> None:
    print(f"device-job: {printable(text)}", file=sys.stderr, flush=True)
