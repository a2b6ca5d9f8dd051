"""Logs one line for each change of a GPU's health."""

import logging
from typing import NamedTuple

from deviceapi.internal.vocabulary import DEGRADED, READY
from deviceapi.wire.device_v1alpha1 import Gpu
from deviceapi_server.api.conditions import find
from deviceapi_server.node.health.readiness import ready_of, reasons_out_of_service

log = logging.getLogger(__name__)


class Health(NamedTuple):
    """The part of a GPU's health whose change is worth a log line."""

    ready: str
    reason: str
    problems: str = ""
    """The warnings and MIG faults of a GPU that is in service."""


_ALL_WELL = Health("True", "InService")


def health_of(gpu: Gpu) -> Health:
    ready = find(gpu.status.conditions, READY)
    if ready is None:
        return _ALL_WELL
    if ready.status == "False":
        return Health(ready.status, ready.reason)
    reasons_out = reasons_out_of_service(gpu).items()
    problems = [f"{id} is out of service: {why}" for id, why in reasons_out if why and id != gpu.spec.uuid]
    if degraded := find(gpu.status.conditions, DEGRADED):
        problems.append(degraded.message)
    return Health(ready.status, ready.reason, "; ".join(problems))


class HealthLog:
    """Remembers what it last logged of each GPU, so that it logs only changes."""

    def __init__(self) -> None:
        self._logged: dict[str, Health] = {}

    def note(self, gpu: Gpu) -> None:
        uuid = gpu.spec.uuid
        ready = ready_of(gpu.status)
        health = health_of(gpu)
        if self._logged.get(uuid, _ALL_WELL) == health:
            return
        self._logged[uuid] = health
        fields = {"gpu": uuid, "ready": ready.status, "reason": ready.reason}
        name = f"GPU {gpu.status.hardware.index} ({uuid})"
        if ready.status == "False":
            action = gpu.status.recommended_action
            advice = f"; recommended action: {action}" if action else ""
            log.warning("%s is out of service: %s%s", name, ready.message, advice, extra=fields)
        elif details := "; ".join(filter(None, (ready.message, health.problems))):
            log.warning("%s is in service, but %s", name, details, extra=fields)
        else:
            log.info("%s is ready: nothing stands against it any more", name, extra=fields)

    def forget(self, uuid: str) -> None:
        self._logged.pop(uuid, None)
