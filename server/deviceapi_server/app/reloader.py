"""Switches a running server to a new configuration."""

import contextlib

from deviceapi.errors import Unavailable
from deviceapi_server.app.configuration import ConfigKeeper
from deviceapi_server.config.load import Configuration
from deviceapi_server.node.holders.tracker import HolderTracker
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.monitors.nvml import NvmlMonitor
from deviceapi_server.node.monitors.vitals import VitalsMonitor
from deviceapi_server.node.provisioning.provisioner import Provisioner
from deviceapi_server.plugin.device_plugin import DevicePlugin
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Trigger

_RETRY_SECONDS = 10.0


class Reloader(Part):
    """Reloads the configuration on request, and keeps retrying a config file that was rejected at the start."""

    def __init__(
        self,
        config: ConfigKeeper,
        inventory: Inventory,
        *,
        monitor: NvmlMonitor,
        vitals: VitalsMonitor,
        holders: HolderTracker,
        provisioner: Provisioner,
        plugin: DevicePlugin | None,
        descriptors: Trigger | None,
    ) -> None:
        self._config = config
        self._inventory = inventory
        self._monitor = monitor
        self._vitals = vitals
        self._holders = holders
        self._provisioner = provisioner
        self._plugin = plugin
        self._descriptors = descriptors
        self.trigger = Trigger()

    async def reload(self) -> None:
        """Raises SetupError, and changes nothing but a check, if the configuration is bad or does not fit the node."""
        if self._descriptors:
            self._descriptors.fire()
        try:
            configuration = self._config.read_again()
            with contextlib.suppress(Unavailable):
                await self._monitor.refresh()  # A new MIG strategy often comes with a new MIG layout.
            await self._holders.refresh()  # A device that a pod holds must not be offered in a new form.
            await self._switch_to(configuration)
        except SetupError as error:
            self._config.reject(error)
            raise

    async def run(self) -> None:
        """Leaves the last good config file as soon as the real one fits the node, which may take a MIG change."""
        while True:
            await self.trigger.wait(_RETRY_SECONDS)
            if configuration := self._config.configuration_to_retry():
                with contextlib.suppress(SetupError):
                    await self._switch_to(configuration)

    async def _switch_to(self, configuration: Configuration) -> None:
        await self._provisioner.reconfigure(configuration.settings)
        self._config.accept(configuration, self._inventory.view)
        self._monitor.reconfigure(configuration.settings)
        self._vitals.reconfigure(configuration.settings)
        if self._plugin:
            self._plugin.register_again()
