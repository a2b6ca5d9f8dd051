"""The `device-labels` command, a replacement for NVIDIA's gpu-feature-discovery."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from importlib.util import find_spec
from pathlib import Path

from deviceapi.errors import ApiError, Conflict, DeadlineExceeded, Unavailable
from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi.internal.runtime.text import printable
from deviceapi_server.config.load import Sources
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.labels.host import read_host
from deviceapi_server.labels.labels import labels_of
from deviceapi_server.labels.settings import LABEL_OPTIONS, LabelSettings, read_label_settings, with_prefixed
from deviceapi_server.node.model.assignments import is_excluded
from deviceapi_server.system.errors import NoDriver, SetupError
from deviceapi_server.system.folders import replace_file
from deviceapi_server.tools.discovery import DiscoveredGpus, discover_in_subprocess
from deviceapi_server.tools.tool import Tool

log = logging.getLogger(__name__)

DESCRIPTION = "Labels this node by its GPUs, through Node Feature Discovery."
_RETRY_SECONDS = 10.0


def main() -> None:
    tool = Tool("device-labels", DESCRIPTION, LABEL_OPTIONS, ("fail_on_init_error", "discovery_strategy", "node_name"))
    tool.parser.add_argument("-o", dest="output_file", metavar="VALUE", help="as --output-file")
    sources = tool.sources(with_prefixed(os.environ))
    with tool.ending_on_errors():
        writer = _LabelWriter(*_read(tool, sources))
        try:
            while True:
                pause = writer.label()
                if writer.label_settings.oneshot:
                    return
                received = tool.wait(pause)
                if received == signal.SIGHUP:
                    writer = _reloaded(tool, sources, writer)
                elif received is not None:
                    return
        finally:
            writer.remove_file()


def _read(tool: Tool, sources: Sources) -> tuple[Settings, LabelSettings]:
    configuration = tool.read(sources)
    settings = configuration.settings
    label_settings = read_label_settings(sources, configuration)
    if settings.discovery_strategy == "tegra":
        raise SetupError("Tegra is not supported; keep NVIDIA's GPU feature discovery there")
    if label_settings.use_node_feature_api and not settings.node_name:
        raise SetupError("a NodeFeature needs --node-name; or give --use-node-feature-api=false")
    if label_settings.use_node_feature_api and find_spec("kubernetes") is None:
        raise SetupError("a NodeFeature needs an extra: pip install 'node-device-api[kubernetes]'")
    return settings, label_settings


def _reloaded(tool: Tool, sources: Sources, writer: "_LabelWriter") -> "_LabelWriter":
    try:
        new = _LabelWriter(*_read(tool, sources))
    except SetupError as error:
        log.error("The configuration was not reloaded, and the running one stays: %s", printable(str(error)))
        return writer
    if new.file != writer.file:
        writer.remove_file()
    return new


class _LabelWriter:
    """Computes and publishes the labels under one configuration. A reload creates a new writer."""

    def __init__(self, settings: Settings, label_settings: LabelSettings) -> None:
        self._settings = settings
        self.label_settings = label_settings
        self._warnings = LogOnce(log)
        self._timestamp = {} if label_settings.no_timestamp else {"nvidia.com/gfd.timestamp": str(int(time.time()))}
        self.file = (
            Path(label_settings.output_file)
            if label_settings.output_file and not label_settings.use_node_feature_api
            else None
        )

    def label(self) -> float | None:
        """Publishes the labels once. Returns the seconds until the next time, or None to wait for a signal."""
        discovered = self._discover()
        host = read_host(self.label_settings.machine_type_file, Kernel())
        if host.machine_type is None:  # This stands in for NVIDIA's labeller, whose readers expect the word.
            host = host._replace(machine_type="unknown")
        labels = (
            labels_of(discovered.gpus, discovered.cliques, host, self._settings, counts_split_gpus=True)
            | self._timestamp
        )
        try:
            self._publish(labels)
        except (ApiError, OSError) as error:
            if self.label_settings.oneshot or not isinstance(error, Conflict | DeadlineExceeded | Unavailable):
                raise SetupError(f"cannot publish the labels: {error}") from None
            self._warnings.update([*discovered.problems, f"Cannot publish the labels, and will try again: {error}"])
            return _RETRY_SECONDS
        self._warnings.update(discovered.problems)
        return self.label_settings.sleep_interval

    def remove_file(self) -> None:
        """Removes the feature file, unless --oneshot or an infinite interval means that it should stay."""
        if self.file and not self.label_settings.oneshot and self.label_settings.sleep_interval is not None:
            with contextlib.suppress(OSError):
                self.file.unlink()

    def _discover(self) -> DiscoveredGpus:
        try:
            discovered = discover_in_subprocess(self._settings)
        except NoDriver as error:
            if self._settings.fail_on_init_error:
                raise
            return DiscoveredGpus([], set(), [str(error)])
        is_split = any(gpu.hardware.mig_enabled and not is_excluded(gpu, self._settings) for gpu in discovered.gpus)
        if self._settings.sharing.mps and is_split:
            problem = "sharing.mps cannot be used while a GPU is in MIG mode; use sharing.timeSlicing"
            # A script should see the failure, whereas a running node keeps its other labels.
            if self.label_settings.oneshot:
                raise SetupError(problem)
            discovered.problems.append(problem)
        return discovered

    def _publish(self, labels: dict[str, str]) -> None:
        text = "".join(f"{key}={value}\n" for key, value in labels.items())
        if self.label_settings.use_node_feature_api:
            from deviceapi_server.labels.node_feature import keep_node_feature

            asyncio.run(keep_node_feature(labels, self._settings.node_name, self.label_settings))
        elif self.file:
            replace_file(self.file, text.encode(), 0o644)
        else:
            print(text, end="", flush=True)
