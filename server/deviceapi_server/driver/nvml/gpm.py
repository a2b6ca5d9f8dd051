"""Reads profiling metrics from NVML's GPU Performance Monitoring (GPM), which computes them between two samples."""

import contextlib
import math
import time
from typing import Any

import pynvml as nvml

from deviceapi_server.driver.nvml.calls import Handle
from deviceapi_server.driver.telemetry import Measure, Measurements

SHORTEST_WINDOW_SECONDS = 1.0
"""NVML needs over 100 ms between samples. A scrape that comes sooner than this gets the last result again."""

_MEASURES = {
    nvml.NVML_GPM_METRIC_GRAPHICS_UTIL: Measure.GRAPHICS_PERCENT,
    nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: Measure.TENSOR_PERCENT,
    nvml.NVML_GPM_METRIC_DRAM_BW_UTIL: Measure.DRAM_PERCENT,
    nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC: Measure.PCIE_SENT_MIB_PER_SECOND,
    nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC: Measure.PCIE_RECEIVED_MIB_PER_SECOND,
}


def has_gpm(gpu: Handle) -> bool:
    with contextlib.suppress(nvml.NVMLError):
        return bool(nvml.nvmlGpmQueryDeviceSupport(gpu).isSupportedDevice)
    return False


class GpmSampler:
    """Keeps the last sample of one GPU or GPU instance, so that no scrape has to wait for a second one.

    The sample is NVML's memory, so `free` must be called before NVML is shut down.
    """

    def __init__(self, instance_id: int | None) -> None:
        self._instance_id = instance_id
        self._sample: Any | None = None
        self._sampled_at = 0.0
        self._measurements: Measurements = {}

    def measure(self, gpu: Handle) -> Measurements:
        """Returns the averages since the last sample. A vGPU may claim support and then fail, which gives none."""
        if self._sample is not None and time.monotonic() - self._sampled_at < SHORTEST_WINDOW_SECONDS:
            return self._measurements
        earlier = self._sample
        self._sample = None
        self._measurements = {}
        with contextlib.suppress(nvml.NVMLError):
            self._sample = self._take_sample(gpu)
            self._sampled_at = time.monotonic()
            if earlier is not None:
                self._measurements = _between(earlier, self._sample)
        _free(earlier)
        return self._measurements

    def free(self) -> None:
        _free(self._sample)
        self._sample = None

    def _take_sample(self, gpu: Handle) -> Any:
        sample = nvml.nvmlGpmSampleAlloc()
        try:
            if self._instance_id is None:
                nvml.nvmlGpmSampleGet(gpu, sample)
            else:
                nvml.nvmlGpmMigSampleGet(gpu, self._instance_id, sample)
        except nvml.NVMLError:
            _free(sample)
            raise
        return sample


def _between(earlier: Any, later: Any) -> Measurements:
    request = nvml.c_nvmlGpmMetricsGet_t(
        version=nvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(_MEASURES), sample1=earlier, sample2=later
    )
    metrics = request.metrics[: len(_MEASURES)]  # These are views of the request's own memory.
    for metric, metric_id in zip(metrics, _MEASURES, strict=True):
        metric.metricId = metric_id
    nvml.nvmlGpmMetricsGet(request)
    return {
        measure: metric.value
        for metric, measure in zip(metrics, _MEASURES.values(), strict=True)
        if metric.nvmlReturn == nvml.NVML_SUCCESS and math.isfinite(metric.value) and metric.value >= 0
    }


def _free(sample: Any | None) -> None:
    if sample is not None:
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlGpmSampleFree(sample)
