"""Calls our commands inside the test's process, which saves the half second that each takes to start.

Each command also has tests that start it as a process. Use those for signals, terminals, pipes and imports.
"""

import asyncio
import contextlib
import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
from importlib.metadata import entry_points
from types import SimpleNamespace
from unittest import mock

from tests.support.processes import environment

_ENTRY_POINTS = entry_points(group="console_scripts")
_one_at_a_time = threading.Lock()


def call(program, *arguments, input=None, cwd=None, **variables):
    """As `processes.run`. The command has the process's streams, variables and folder to itself meanwhile."""
    argv = [program, *map(str, arguments)]
    given = input.encode() if isinstance(input, str) else input or b""
    streams = {name: io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for name in ("stdout", "stderr")}
    main = _ENTRY_POINTS[program].load()
    with (
        _one_at_a_time,
        tempfile.TemporaryFile("w+", encoding="utf-8") as stdin,
        mock.patch.multiple(sys, argv=argv, stdin=stdin, **streams),
        mock.patch.dict(os.environ, environment(**variables), clear=True),
        mock.patch("click.core._detect_program_name", return_value=program),
        contextlib.chdir(cwd or "."),
        _restoring_the_signal_mask(),
    ):
        os.pwrite(stdin.fileno(), given, 0)
        code = _exit_code_of(main)
    return subprocess.CompletedProcess(argv, code, *(stream.buffer.getvalue().decode() for stream in streams.values()))


@contextlib.contextmanager
def _restoring_the_signal_mask():
    """The servers block signals as they start, and every process that a later test starts would inherit that."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _exit_code_of(main):
    try:
        outcome = main()
    except SystemExit as exit:
        outcome = exit.code
    if isinstance(outcome, str):
        print(outcome, file=sys.stderr)
        return 1
    return outcome or 0


async def call_ctl(*arguments, **options):
    """Calls device-ctl with its async part on the test's loop, since gRPC copes badly with a second one."""
    loop = asyncio.get_running_loop()
    on_our_loop = SimpleNamespace(run=lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result())
    with mock.patch("deviceapi_client._ctl.command.asyncio", on_our_loop):
        return await asyncio.to_thread(call, "device-ctl", *arguments, **options)
