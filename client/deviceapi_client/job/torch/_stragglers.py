"""Finds out whether this rank computes more slowly than its peers, and reports its GPU if that lasts."""

import contextlib
import logging
import os
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from deviceapi.errors import ApiError
from deviceapi_client.job._devices import Device
from deviceapi_client.job._pod import Pod

log = logging.getLogger("deviceapi_client")

WINDOW_STEPS = 20
SLOW_WINDOWS = 3
SLOW_SPEED = 0.75
"""A rank is slow below this share of its peers' median speed."""


class Stopwatch:
    """Adds up the timed blocks of each step. On a GPU it uses CUDA's events, so that it never waits for a kernel."""

    def __init__(self) -> None:
        self._steps: list[list[tuple[Any, Any]]] = [[]]

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        on_gpu = torch.cuda.is_initialized()
        start = _mark(on_gpu)
        yield
        self._steps[-1].append((start, _mark(on_gpu)))

    def end_step(self) -> None:
        self._steps.append([])

    def take_median(self) -> float:
        """Returns the median seconds of the steps since the last call, or 0 if none was timed."""
        steps = [blocks for blocks in self._steps if blocks and all(_has_passed(end) for _, end in blocks)]
        self._steps = [[]]
        return statistics.median([sum(_seconds(*block) for block in blocks) for blocks in steps] or [0.0])


def _mark(on_gpu: bool) -> Any:
    if not on_gpu:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _has_passed(mark: Any) -> bool:
    return isinstance(mark, float) or bool(mark.query())


def _seconds(start: Any, end: Any) -> float:
    return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1000)


class StragglerDetector:
    """Judges one rank by every rank's times, window after window."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._slow_windows = 0

    def judge(self, seconds: Sequence[float], pod: Pod | None) -> None:
        """Reports once for each spell. `seconds` has each rank's median, or 0 for one that times nothing."""
        peers = [each for rank, each in enumerate(seconds) if rank != self._rank and each]
        own = seconds[self._rank]
        usual = statistics.median(peers) if peers else own
        self._slow_windows = self._slow_windows + 1 if own * SLOW_SPEED > usual else 0
        if self._slow_windows == SLOW_WINDOWS:
            message = (
                f"rank {self._rank} computes for {own * 1000:.1f} ms a step, and its peers for {usual * 1000:.1f} ms; "
                f"it has been slow for {SLOW_WINDOWS * WINDOW_STEPS} steps"
            )
            log.warning("This rank is a straggler: %s", message)
            if pod:
                threading.Thread(target=_report, args=(pod, _current_device(pod), message), name="report").start()


def _current_device(pod: Pod) -> Device | int | None:
    """PyTorch knows its device's UUID even where CUDA's order cannot be told. Older versions have only its number."""
    if not torch.cuda.is_initialized():
        return None
    ordinal = torch.cuda.current_device()
    uuid = str(getattr(torch.cuda.get_device_properties(ordinal), "uuid", ""))
    return next((device for device in pod.devices if device.uuid.partition("-")[2] == uuid), ordinal)


def _report(pod: Pod, device: Device | int | None, message: str) -> None:
    try:
        pod.report("Straggler", device=_ordinal_by_convention(pod) if device is None else device, message=message)
    except ApiError as error:
        log.warning("The straggler's GPU could not be reported: %s", error)


def _ordinal_by_convention(pod: Pod) -> int:
    """A rank that has not used CUDA, as in a test, is taken to have the GPU of its local rank, or its only one."""
    with contextlib.suppress(ApiError):
        pod.device(1)
        return int(os.environ.get("LOCAL_RANK", "0"))
    return 0
