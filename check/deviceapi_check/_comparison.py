"""Checks that the server's facts, vitals, readings, links and labels agree with `nvidia-smi`."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from deviceapi.v1alpha1 import Gpu
from deviceapi_check import _pairs
from deviceapi_check._gpus import described, name_of
from deviceapi_check._pairs import Pair, Value
from deviceapi_check._programs import ProgramFailed
from deviceapi_check._results import Difference, Result, counted, failed, not_checked, passed
from deviceapi_check._server import ScratchServer
from deviceapi_check._smi import Smi, SmiReport
from deviceapi_server.node.monitors.vitals import READINGS_KEPT_SECONDS

CHECKS = ("facts", "vitals", "readings", "links", "labels")

_MAX_ROUNDS = 4


class Comparison:
    """The samples of one check's values.

    A running job moves a value between our sample and nvidia-smi's. So ours agrees if it lies within the range of
    nvidia-smi's samples, which are taken before and after it.
    """

    def __init__(self, check: str) -> None:
        self._check = check
        self._samples: dict[str, list[Pair]] = {}

    def add(self, pairs: Iterable[Pair], gpu: Gpu | None = None) -> None:
        for pair in pairs:
            if pair.theirs is not None:
                subject = f"{name_of(gpu)} {pair.name}" if gpu else pair.name
                self._samples.setdefault(subject, []).append(pair)

    def differences(self) -> list[Difference]:
        return [
            Difference(subject, _show(pairs[-1].ours), _show(pairs[-1].theirs))
            for subject, pairs in self._samples.items()
            if not any(_agrees(pair.ours, pairs) for pair in pairs)
        ]

    def result(self) -> Result:
        total = counted(len(self._samples), "value")
        if not self._samples:
            return not_checked(self._check, "nvidia-smi reports none")
        if differences := self.differences():
            return failed(self._check, f"nvidia-smi disagrees on {len(differences)} of {total}", differences)
        return passed(self._check, f"nvidia-smi agrees on {total}")


def _agrees(ours: Value, samples: list[Pair]) -> bool:
    if ours is None or isinstance(ours, str | bool):
        return any(pair.theirs == ours for pair in samples)
    theirs = [float(pair.theirs or 0) for pair in samples]
    return min(theirs) - samples[0].tolerance <= ours <= max(theirs) + samples[0].tolerance


def _show(value: Value) -> str:
    if value is None or value == "":
        return "nothing"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


async def compare_with_smi(server: ScratchServer, smi: Smi, report: SmiReport) -> AsyncIterator[Result]:
    """`report` was taken just before."""
    facts = Comparison("facts")
    for gpu in _in_both(server, report):
        facts.add(_pairs.fact_pairs(gpu.status.hardware, report, report.gpus[gpu.spec.uuid]), gpu)
    yield facts.result()

    for result in await _compare_moving_values(server, smi, report):
        yield result
    yield await _compare_links(server, smi, report)
    yield await _compare_labels(server, report)


async def _compare_moving_values(server: ScratchServer, smi: Smi, before: SmiReport) -> list[Result]:
    vitals = Comparison("vitals")
    readings = Comparison("readings")
    for round in range(_MAX_ROUNDS):
        if round:
            await asyncio.sleep(READINGS_KEPT_SECONDS)
        gpus = _in_both(server, before)
        measured = [await server.clientset.device_v1alpha1.gpus.readings(gpu.key) for gpu in gpus]
        try:
            after = await smi.report()
        except ProgramFailed as error:
            return [failed(check, str(error)) for check in ("vitals", "readings")]
        for gpu, ours in zip(gpus, measured, strict=True):
            for theirs in (each.gpus[gpu.spec.uuid] for each in (before, after) if gpu.spec.uuid in each.gpus):
                vitals.add(_pairs.vital_pairs(gpu.status.vitals, theirs), gpu)
                readings.add(_pairs.reading_pairs(ours, theirs), gpu)
        if not (vitals.differences() or readings.differences()):
            break
        before = after
    return [vitals.result(), readings.result()]


async def _compare_links(server: ScratchServer, smi: Smi, report: SmiReport) -> Result:
    """The XML report says nothing of NVLinks or peers, so two other reports are read."""
    gpus = _in_both(server, report)
    try:
        nvlinks_up = await smi.nvlinks_up()
        topology = await smi.topology() if len(gpus) > 1 else {}
    except ProgramFailed as error:
        return not_checked("links", str(error))
    peers = {gpu.spec.uuid: gpu.status.hardware for gpu in gpus}
    links = Comparison("links")
    for gpu in gpus:
        links.add(_pairs.link_pairs(gpu, peers, topology, nvlinks_up), gpu)
    return links.result()


async def _compare_labels(server: ScratchServer, report: SmiReport) -> Result:
    if len(described(server.gpus)) < len(server.gpus):
        return not_checked("labels", "they also count GPUs that NVML cannot read")
    await server.wait_until(lambda: server.node.status.labels)
    labels = Comparison("labels")
    labels.add(_pairs.label_pairs(server.node.status.labels, report))
    return labels.result()


def _in_both(server: ScratchServer, report: SmiReport) -> list[Gpu]:
    return [gpu for gpu in described(server.gpus) if gpu.spec.uuid in report.gpus]
