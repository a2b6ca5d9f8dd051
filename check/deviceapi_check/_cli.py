"""The `device-check` command."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import os
import platform
import signal
import sys
from importlib.metadata import version
from pathlib import Path

from deviceapi.internal.driver_roots import find_driver_root
from deviceapi.internal.runtime.text import printable
from deviceapi_check._results import Result, Verdict, verdict_on
from deviceapi_check._run import Run
from deviceapi_server.config.flags import add_options
from deviceapi_server.config.load import Sources, resolve_setting
from deviceapi_server.config.settings import OPTIONS, Settings
from deviceapi_server.system.errors import SetupError

_DESCRIPTION = (
    "Tries the real server on this machine's GPUs: discovery, allocation, CUDA and a release of the driver. "
    "It changes nothing, and is safe beside NVIDIA's device plugin and running jobs."
)
_EPILOG = "It exits with 0 if the main job ran, 1 if a check failed, and 3 if none failed but the job could not run."
# The server's settings that say where things are. No other setting is taken from the environment.
_SERVER_SETTINGS = ("driver_root", "dev_root", "container_driver_root", "host_root", "cdi_hook_path", "kernel_log")
_LOG_LINES = 200


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) <= 3600:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds above 0, up to 3600")
    return seconds


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("device-check", description=_DESCRIPTION, epilog=_EPILOG, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"device-check {version('node-device-api')}")
    parser.add_argument("-o", "--output", choices=("text", "json"), default="text", help="json suits a bug report")
    parser.add_argument("--record", type=Path, metavar="FILE", help="also write the node as a profile for the fake")
    parser.add_argument(
        "--timeout", type=_seconds, default=120, metavar="SECONDS", help="the limit for each step (default 120)"
    )
    add_options(parser, {name: OPTIONS[name] for name in _SERVER_SETTINGS}, {})
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    sources = Sources(vars(options), os.environ, {})
    try:
        settings = Settings(**{name: resolve_setting(name, sources) for name in _SERVER_SETTINGS})
    except SetupError as error:
        parser.error(printable(str(error)))
    run = Run(_with_the_usual_roots(settings), options.timeout, records=bool(options.record))
    try:
        results = asyncio.run(_collect(run, prints=options.output == "text"))
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("device-check: interrupted")
    except OSError as error:
        sys.exit(f"device-check: {printable(str(error))}")
    verdict, summary = verdict_on(results)
    print(_as_json(results, verdict, summary, run) if options.output == "json" else f"\n{summary}")
    if options.record:
        _write_profile(run.profile, options.record)
    sys.exit(verdict)


def _with_the_usual_roots(settings: Settings, host_root: Path = Path("/")) -> Settings:
    """On a host whose driver is in a driver container's root or in GKE's, looks there as a deployed server would."""
    is_root_given = settings.host_root or settings.driver_root != "/" or Path(settings.container_driver_root).is_dir()
    if is_root_given or find_driver_root(host_root, "/") == "/":
        return settings
    return dataclasses.replace(settings, host_root=str(host_root))


async def _collect(run: Run, *, prints: bool) -> list[Result]:
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    results = []
    async with contextlib.aclosing(run.results()) as coming:
        async for result in coming:
            results.append(result)
            if prints:
                print(result.as_text(), flush=True)
    return results


def _as_json(results: list[Result], verdict: Verdict, summary: str, run: Run) -> str:
    report = {
        "verdict": verdict.name.lower(),
        "summary": summary,
        "versions": {name: version(name) for name in ("node-device-api", "nvidia-ml-py", "grpcio")}
        | {"python": platform.python_version(), "system": platform.platform()},
        "checks": [dataclasses.asdict(result) for result in results],
        "serverLog": run.server_log[-_LOG_LINES:],
    }
    return json.dumps(report, indent=2)


def _write_profile(profile: str, path: Path) -> None:
    if not profile:
        sys.exit(f"device-check: {printable(str(path))} was not written, since no GPU could be read")
    try:
        path.write_text(profile)
    except OSError as error:
        sys.exit(f"device-check: cannot write {printable(str(path))}: {error.strerror}")
