"""The vitals and readings of simulated GPUs."""

from collections.abc import Mapping
from typing import TypeVar

from deviceapi.internal.runtime.text import quote
from deviceapi.wire.device_v1alpha1 import Hardware, Readings, Vitals

M = TypeVar("M", Vitals, Readings)

_FABRIC_STATES = ("NotStarted", "InProgress", "Completed", "Failed", None)
# The fields that a test may set. The server computes the others.
SETTABLE = {
    field.name
    for message in (Vitals, Readings)
    for field in message.DESCRIPTOR.fields
    if not field.name.startswith("best_") and field.name != "time"
}


def healthy_vitals(gpu: Hardware) -> Vitals:
    """Returns a healthy GPU's vitals, with only the fields that its model reports."""
    vitals = Vitals(hardware_slowdown=False, thermal_slowdown=False, power_brake_slowdown=False)
    vitals.pcie_width = 16
    vitals.max_pcie_width = 16
    if gpu.brand != "GeForce":
        vitals.ecc_enabled = True
        vitals.uncorrectable_ecc_errors = 0
        if gpu.architecture == "Volta":
            vitals.retired_pages = 0
            vitals.retirement_pending = False
        else:
            vitals.remapped_rows_correctable = 0
            vitals.remapped_rows_uncorrectable = 0
            vitals.remap_pending = False
            vitals.remap_failed = False
            vitals.sram_threshold_exceeded = False
            vitals.unrepairable_memory = False
    if links := gpu.nvswitch_links + sum(link.nvlinks for link in gpu.links):
        vitals.nvlinks_up = links
    if gpu.nvswitch_links and gpu.architecture == "Hopper":
        vitals.fabric_state = "Completed"
    return vitals


def idle_readings(gpu: Hardware) -> Readings:
    readings = Readings(
        temperature_celsius=32,
        power_watts=70,
        power_limit_watts=700,
        sm_clock_mhz=345,
        memory_clock_mhz=2619,
        memory_used_bytes=0,
        pcie_replays=0,
        clock_reasons=["Idle"],
    )
    if gpu.brand != "GeForce":
        readings.correctable_ecc_errors = 0
        readings.uncorrectable_ecc_errors = 0
    if not gpu.mig_enabled:
        readings.utilization_percent = 0
        readings.memory_utilization_percent = 0
    return readings


def with_values(vitals: Vitals, readings: Readings, values: Mapping[str, object]) -> tuple[Vitals, Readings]:
    if unknown := values.keys() - SETTABLE:
        raise ValueError(f"{quote(min(unknown))} is no vital or reading; they are {', '.join(sorted(SETTABLE))}")
    if values.get("fabric_state") not in _FABRIC_STATES:
        raise ValueError(f"fabric_state must be one of {', '.join(map(str, _FABRIC_STATES))}")
    return _with(vitals, values), _with(readings, values)


def cured_by_a_reset(vitals: Vitals) -> dict[str, object]:
    cured: dict[str, object] = {
        name: False for name in ("remap_pending", "retirement_pending") if vitals.HasField(name)
    }
    counts = ("correctable_ecc_errors", "uncorrectable_ecc_errors") if vitals.ecc_enabled else ()
    return cured | dict.fromkeys(counts, 0)


def _with(message: M, values: Mapping[str, object]) -> M:
    changed = type(message).FromString(message.SerializeToString())
    for name in values.keys() & message.DESCRIPTOR.fields_by_name.keys():
        changed.ClearField(name)
        try:
            changed.MergeFrom(type(message)(**{name: values[name]}))  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise ValueError(f"{name} cannot be {values[name]!r}") from None
    return changed
