"""What the measurements share: the sample objects, the timers, and starting a server."""

import asyncio
import contextlib
import itertools
import json
import re
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from deviceapi.v1alpha1 import Condition, Gpu, GpuSpec, GpuStatus, Hardware, ObjectMeta, Vitals
from deviceapi_fake._profiles import load_profile
from deviceapi_fake._vitals import healthy_vitals
from tests.support.processes import Processes

Figures = dict[str, float]

BACKLOG = 4000
WRITERS = 32
WATCHERS = 100

_changes = itertools.count()


def sample_gpu(number: int, *, full: bool = False) -> Gpu:
    """About 400 bytes as stored, with three conditions. A `full` one also has the hardware and vitals of an H100."""
    name, now = f"gpu-{number:08x}-1111-2222-3333-444444444444", datetime.now(UTC)
    conditions = [
        Condition(
            type=type, status="True", reason="ChecksPassed", message="every check has passed", last_transition_time=now
        )
        for type in ("Ready", "NVMLReady", "BurnInReady")
    ]
    gpu = Gpu(metadata=ObjectMeta(name=name), spec=GpuSpec(uuid=name), status=GpuStatus(conditions=conditions))
    if full:
        hardware = next(iter(load_profile("h100", 8, "node").gpus.values()))
        gpu.status.hardware = Hardware.parse(hardware.SerializeToString())
        gpu.status.vitals = Vitals.parse(healthy_vitals(hardware).SerializeToString())
    return gpu


def next_message() -> str:
    return f"check {next(_changes):07d} has passed"


def median_ms(seconds: list[float]) -> float:
    """The first tenth is warm-up."""
    return statistics.median(seconds[len(seconds) // 10 :]) * 1000


async def timed(call: Callable[[], Awaitable[object]], count: int, pause: float = 0) -> list[float]:
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        await call()
        seconds.append(time.perf_counter() - started)
        if pause:
            await asyncio.sleep(pause)
    return seconds


def resident_mib(pid: int | str = "self", *, peak: bool = False) -> float:
    found = re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) / 1024


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


@contextlib.contextmanager
def scratch() -> Iterator[Processes]:
    with tempfile.TemporaryDirectory(prefix="b") as folder, contextlib.closing(Processes(Path(folder))) as processes:
        yield processes


def report(figures: Figures) -> None:
    print(json.dumps(figures), flush=True)
