"""Lets go of NVIDIA's driver during an upgrade, while the server stays up so that pods with claims can end."""

import contextlib
from collections.abc import Callable

from deviceapi.errors import Unavailable
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_server.dra.wiring import Wiring
from deviceapi_server.system.triggers import Trigger

_POLL_SECONDS = 1.0


class DriverPause:
    """Lasts from the Node's label until the GPUs have been discovered anew.

    The GPU Operator lifts its label before it has built the new driver, which takes minutes.
    """

    def __init__(self, wiring: Wiring, on_change: Callable[[], None]) -> None:
        self._wiring = wiring
        self._on_change = on_change
        self._label = ""
        self.is_active = False
        self.trigger = Trigger(wiring.clock)

    @property
    def why(self) -> str:
        """Says why no device may be offered. It is empty unless the pause is active."""
        if self._label:
            return f"the driver is closed while the Node has the label {self._label}"
        return "the NVIDIA driver has not answered since its upgrade" if self.is_active else ""

    def follow(self, label: str) -> None:
        """Takes the Node's label that asks for a pause, or an empty string if it has none."""
        if label != self._label:
            self._label = label
            self.is_active = True
            self._wiring.pause_driver(self.why if label else "")
            self._on_change()
            self.trigger.fire()

    async def run(self) -> None:
        async with TaskScope() as tasks:
            while True:
                await self.trigger.wait(_POLL_SECONDS if self.is_active and not self._label else None)
                if self._label:  # A test would keep the module loaded, and no drain ends it.
                    gpus = self._wiring.inventory.view.under_test
                    tasks.spawn(self._wiring.stop_burn_ins(gpus, "the driver is being upgraded"), "stop burn-ins")
                elif self.is_active:
                    await self._end_if_the_driver_answers()

    async def _end_if_the_driver_answers(self) -> None:
        with contextlib.suppress(Unavailable):
            await self._wiring.rediscover()
            if not self._label:
                self.is_active = False
                self._on_change()
