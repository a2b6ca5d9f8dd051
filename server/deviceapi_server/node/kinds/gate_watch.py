"""Fails a check when nothing opens a readiness gate, since such a GPU has no fault that would call anyone."""

import math

from deviceapi.clock import Clock
from deviceapi.health import Source, gpu_findings
from deviceapi.wire.device_v1alpha1 import Gpu
from deviceapi_server.api.objects import Objects
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.store.history import Event
from deviceapi_server.system.parts import Part

PATIENCE_SECONDS = 1800.0


class GateWatch(Part):
    """Times the free GPUs that only a gate keeps out. A node's GPUs may queue, so each verdict starts the time anew."""

    def __init__(self, gpus: Objects, inventory: Inventory, clock: Clock) -> None:
        self._inventory = inventory
        self._clock = clock
        self._waiting: dict[str, tuple[float, list[str]]] = {}
        self._last_verdict_at = -math.inf
        self._is_failing = False
        for gpu in gpus.list():
            self._note(gpu.metadata.name, gpu)
        gpus.subscribe(self._on_change)

    def problems(self) -> dict[str, str]:
        limit = self._clock.monotonic() - PATIENCE_SECONDS
        stuck = {
            uuid: gates
            for uuid, (since, gates) in self._waiting.items()
            if max(since, self._last_verdict_at) <= limit and uuid in self._inventory.records
        }
        # A long test is waited for. Once the check has failed, a further try does not make it pass.
        self._is_failing = bool(stuck) and (self._is_failing or not self._inventory.view.under_test)
        if not self._is_failing:
            return {}
        gates = ", ".join(sorted({gate for each in stuck.values() for gate in each}))
        indexes = sorted(self._inventory.records[uuid].hardware.index for uuid in stuck)
        return {
            "gates": f"nothing has opened the gate {gates} of GPU {', '.join(map(str, indexes))} in "
            f"{PATIENCE_SECONDS / 60:g} minutes; see to the agent that should, such as device-agent --burn-in"
        }

    def _on_change(self, event: Event) -> None:
        gpu = Gpu() if event.deleted else Gpu.FromString(event.data)
        self._note(event.key.name, gpu)

    def _note(self, uuid: str, gpu: Gpu) -> None:
        holds = (
            [each for each in gpu_findings(gpu.status) if each.is_out_of_service] if gpu.status.readiness_gates else []
        )
        gates = [each.condition for each in holds if each.source is Source.GATE]
        since, earlier = self._waiting.pop(uuid, (self._clock.monotonic(), gates))
        if len(gates) < len(earlier):
            self._last_verdict_at = self._clock.monotonic()
        if gates and len(gates) == len(holds) and not gpu.status.allocations:
            self._waiting[uuid] = since, gates
