"""The metrics of discovered GPUs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from deviceapi.health import Action
from deviceapi.internal.burn_ins import Verdict, last_with
from deviceapi.wire.device_v1alpha1 import Gpu, GpuStatus, Hardware, Readings
from deviceapi_server.node.health.xids import action_for
from deviceapi_server.system.parts import Statistic

HOLDER_LABELS = ("pod_namespace", "pod_name", "container_name")
"""The metrics port empties these, in any metric, unless the operator has asked for them."""
_GPU = ("node", "uuid")
# Prometheus sees no increase in a counter's first value, so these start at zero. A series for every code would cost
# too much, so they are the codes that call for a reset or a reboot, and the harmless ones that are common.
_EXPECTED_XIDS = sorted(
    {13, 31, 43, 45, 63, 94}
    | {code for code in range(200) if action_for(code) not in (Action.NONE, Action.CONTACT_SUPPORT)}
)
# By field: the metric's name, its help, and the factor to Prometheus's base unit.
_GAUGES = {
    "temperature_celsius": ("temperature_celsius", "The GPU's temperature", 1),
    "power_watts": ("power_watts", "The power that it draws", 1),
    "power_limit_watts": ("power_limit_watts", "The most that it may draw", 1),
    "sm_clock_mhz": ("sm_clock_hertz", "The clock of its multiprocessors", 1e6),
    "memory_clock_mhz": ("memory_clock_hertz", "The clock of its memory", 1e6),
    "utilization_percent": ("utilization_ratio", "The share of time in which a kernel ran", 0.01),
    "memory_utilization_percent": ("memory_utilization_ratio", "The share of time in which its memory was busy", 0.01),
    "memory_used_bytes": ("memory_used_bytes", "Its memory that is in use", 1),
}
_COUNTERS = {
    "correctable_ecc_errors": ("correctable_ecc_errors", "Corrected memory errors since its last reset", 1),
    "uncorrectable_ecc_errors": ("uncorrectable_ecc_errors", "Uncorrectable memory errors since its last reset", 1),
    "pcie_replays": ("pcie_replays", "Packets that its PCIe link had to send again", 1),
}


def gpu_statistics(node: str, gpus: Sequence[Gpu]) -> Iterator[Statistic]:
    statuses = [((node, gpu.spec.uuid), gpu.status) for gpu in gpus]
    yield Statistic(
        "gpu_info",
        "1 for each GPU, with the facts by which people know it",
        (*_GPU, "index", "product", "serial", "driver"),
        {(*gpu, *_facts_of(status.hardware)): 1 for gpu, status in statuses},
    )
    yield Statistic(
        "gpu_condition",
        "1 for each condition of a GPU",
        (*_GPU, "type", "status", "reason"),
        {(*gpu, each.type, each.status, each.reason): 1 for gpu, status in statuses for each in status.conditions},
    )
    yield Statistic(
        "mig_device_healthy",
        "Whether no fault stands against a MIG device",
        (*_GPU, "mig_uuid"),
        {(*gpu, mig.uuid): mig.healthy for gpu, status in statuses for mig in status.hardware.mig_devices},
    )
    yield Statistic(
        "gpu_holder",
        "Devices of a GPU that a container holds",
        (*_GPU, *HOLDER_LABELS),
        Counter(
            (*gpu, held.namespace, held.pod, held.container) for gpu, status in statuses for held in status.allocations
        ),
    )
    yield Statistic(
        "gpu_holders_known",
        "Whether the kubelet said who holds a GPU",
        _GPU,
        {gpu: status.allocations_known for gpu, status in statuses},
    )
    yield from _xid_statistics(statuses)
    yield from _burn_in_statistics(statuses)
    yield Statistic(
        "gpu_vital",
        "Each vital of a GPU that is a number, or true or false",
        (*_GPU, "vital"),
        {
            (*gpu, field.name): value
            for gpu, status in statuses
            for field, value in status.vitals.ListFields()
            if isinstance(value, int)
        },
    )


def _facts_of(hardware: Hardware) -> tuple[str, ...]:
    return str(hardware.index), hardware.product_name, hardware.serial, hardware.driver_version


def _xid_statistics(statuses: Sequence[tuple[tuple[str, str], GpuStatus]]) -> Iterator[Statistic]:
    counts: dict[tuple[str, ...], float] = {(*gpu, str(code)): 0 for gpu, _ in statuses for code in _EXPECTED_XIDS}
    counts |= {(*gpu, str(record.code)): record.count for gpu, status in statuses for record in status.xids}
    yield Statistic("gpu_xids", "Xids since boot", (*_GPU, "xid"), counts, is_counter=True)
    yield Statistic(
        "gpu_any_xid",
        "Xids of any code since boot",
        _GPU,
        {gpu: sum(record.count for record in status.xids) for gpu, status in statuses},
        is_counter=True,
    )


def _burn_in_statistics(statuses: Sequence[tuple[tuple[str, str], GpuStatus]]) -> Iterator[Statistic]:
    attempts = {gpu: last_with(status, Verdict.PASSED, Verdict.FAILED, Verdict.NOT_RUN) for gpu, status in statuses}
    passes = {gpu: last_with(status, Verdict.PASSED) for gpu, status in statuses}
    yield Statistic(
        "gpu_burn_in_timestamp_seconds",
        "When a GPU's last test ended, and how. One that gave way does not count",
        (*_GPU, "verdict", "reason"),
        {(*gpu, each.verdict, each.reason): each.end_time.seconds for gpu, each in attempts.items() if each},
    )
    yield Statistic(
        "gpu_burn_in_bytes_per_second",
        "Each bandwidth of the last test that a GPU passed",
        (*_GPU, "rate"),
        {(*gpu, rate.name): rate.bytes_per_second for gpu, each in passes.items() if each for rate in each.rates},
    )


def reading_statistics(node: str, readings: Mapping[str, Readings]) -> Iterator[Statistic]:
    for field, (name, help, factor) in (_GAUGES | _COUNTERS).items():
        values: dict[tuple[str, ...], float] = {
            (node, uuid): getattr(each, field) * factor for uuid, each in readings.items() if each.HasField(field)
        }
        yield Statistic(f"gpu_{name}", help, _GPU, values, is_counter=field in _COUNTERS)
    yield Statistic(
        "gpu_clock_reason",
        "1 for each reason why a GPU's clocks are below their most",
        (*_GPU, "reason"),
        {(node, uuid, reason): 1 for uuid, each in readings.items() for reason in each.clock_reasons},
    )
