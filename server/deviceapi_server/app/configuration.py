"""Holds the active configuration, and saves the last config file that worked as a fallback."""

import contextlib
import functools
import logging
from pathlib import Path

from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi_server.config.load import Configuration, Sources, load, resolve_setting
from deviceapi_server.config.settings import Settings
from deviceapi_server.node.model.view import NodeView
from deviceapi_server.system.errors import NoDriver, SetupError
from deviceapi_server.system.folders import replace_file
from deviceapi_server.system.parts import Part, failing
from deviceapi_server.system.triggers import Trigger
from deviceapi_server.system.worker import Worker

log = logging.getLogger(__name__)

# The saved copy is checked periodically, because its disk may have been full, or its folder removed.
_SAVE_SECONDS = 10.0


def _driver_paths(settings: Settings) -> tuple[str, str]:
    return settings.driver_root, settings.container_driver_root


def _save_copy(text: str | None, copy: Path) -> None:
    if text is None:
        if copy.exists():  # The node now runs without a config file, so the copy is out of date.
            copy.unlink()
    elif not copy.exists() or copy.read_bytes() != text.encode():
        replace_file(copy, text.encode(), 0o600)


class ConfigKeeper(Part):
    """Owns the active configuration, and keeps a bad config file from taking a node's GPUs out of service.

    Once a file has worked on the node, a copy is saved beside the database. If the file is rejected at a later start,
    the server runs on that copy, and the `configuration` check fails until the real file is accepted.
    """

    def __init__(self, sources: Sources, last_good: Path | None = None) -> None:
        """Loads the configuration. Raises SetupError if neither it nor the saved copy is usable."""
        if last_good is None and (database := resolve_setting("datastore", sources)):
            last_good = Path(f"{database}.last-good-config")
        self._sources = sources
        self._last_good = last_good
        self.trigger = Trigger()
        self._problem = ""
        self._save_errors = LogOnce(log)
        self._runs_on_last_good = False
        self._to_save: Configuration | None = None
        try:
            self.configuration = load(sources)
        except SetupError as error:
            self.configuration = self._load_last_good(error)
        self._driver_paths = _driver_paths(self.settings)
        """The paths that the driver was opened with. A reload cannot change them."""

    @property
    def settings(self) -> Settings:
        return self.configuration.settings

    def problems(self) -> dict[str, str]:
        others = failing({"settings": self.configuration.warnings, "fallback": [self._save_errors.text]})
        return {"configuration": self._problem} | others

    def log_configuration(self) -> None:
        if self._problem:
            log.error("The %s", self._problem.removeprefix("the "))
        for name, value, origin in self.configuration.describe():
            if origin != "the default":
                log.info("%s = %s (from %s)", name, value, origin)
        for warning in self.configuration.warnings:
            log.warning("%s", warning)

    def fall_back(self, error: SetupError) -> Settings:
        """Switches to the last good file, because the start-up settings do not fit the node.

        Re-raises `error` if there is no such file.
        """
        self.configuration = self._load_last_good(error)
        self.log_configuration()
        return self.settings

    def fall_back_for_driver(self, error: NoDriver) -> None:
        """Switches to the last good file if it looks for the driver somewhere else, and otherwise re-raises `error`."""
        configuration = self._load_last_good(error)
        if _driver_paths(configuration.settings) == self._driver_paths:
            raise error
        self.configuration = configuration
        self._driver_paths = _driver_paths(configuration.settings)
        self.log_configuration()

    def configuration_to_retry(self) -> Configuration | None:
        """Returns the configuration that was rejected at start-up, if it loads now.

        It may have been rejected only because it arrived before the GPU layout that it describes.
        """
        if self._runs_on_last_good:
            with contextlib.suppress(SetupError):
                configuration = self.read_again()
                if _driver_paths(configuration.settings) == self._driver_paths:
                    return configuration
        return None

    def read_again(self) -> Configuration:
        return load(self._sources)

    def accept(self, configuration: Configuration, view: NodeView) -> None:
        self.configuration = configuration
        self._problem = ""
        self._runs_on_last_good = False
        log.info("Reloaded the configuration")
        self.log_configuration()
        self.save_if_proven(view)

    def reject(self, error: SetupError) -> None:
        log.error("The configuration was not reloaded, and the running one stays: %s", error)
        self._problem = f"the config file was rejected, and the server runs on the one before until SIGHUP: {error}"

    def save_if_proven(self, view: NodeView) -> None:
        """Schedules a save of the config file, once the view shows that devices are being offered under it."""
        allocatable = view.allocatable
        if self._runs_on_last_good or not allocatable or not allocatable.devices:
            return
        is_proven = _driver_paths(self.settings) == self._driver_paths and not allocatable.cdi_problem
        if allocatable.settings == self.settings and is_proven:
            self._to_save = self.configuration
            self.trigger.fire()

    async def run(self) -> None:
        with Worker("config") as worker:
            while True:
                await self.trigger.wait(_SAVE_SECONDS)
                if self._to_save is None or self._last_good is None:
                    continue
                try:
                    await worker.call(functools.partial(_save_copy, self._to_save.file_text, self._last_good))
                except OSError as error:
                    self._save_errors.update([f"Cannot keep the config file as {self._last_good}: {error.strerror}"])
                else:
                    self._save_errors.clear()

    def _load_last_good(self, error: SetupError) -> Configuration:
        if self._runs_on_last_good or not (self._last_good and resolve_setting("config_file", self._sources)):
            raise error
        try:
            configuration = load(self._sources, file_instead=str(self._last_good))
        except SetupError:
            raise error from None
        self._runs_on_last_good = True
        self._problem = (
            f"the config file was rejected, and the server started on the last good one, {self._last_good}: {error}"
        )
        return configuration
