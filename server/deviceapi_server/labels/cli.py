"""The `device-labels` command, which stands in for NVIDIA's gpu-feature-discovery."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from importlib.util import find_spec
from pathlib import Path

from deviceapi.errors import ApiError, Conflict, DeadlineExceeded, Unavailable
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
from deviceapi_server.system.standing_warnings import StandingWarnings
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
        rounds = _Rounds(*_read(tool, sources))
        try:
            while True:
                pause = rounds.label()
                if rounds.own.oneshot or (number := tool.wait(pause)) not in (None, signal.SIGHUP):
                    return
                if number == signal.SIGHUP:
                    rounds = _reloaded(tool, sources, rounds)
        finally:
            rounds.remove_the_file()


def _read(tool: Tool, sources: Sources) -> tuple[Settings, LabelSettings]:
    configuration = tool.read(sources)
    settings = configuration.settings
    own = read_label_settings(sources, configuration)
    if settings.discovery_strategy == "tegra":
        raise SetupError("Tegra is not supported; keep NVIDIA's GPU feature discovery there")
    if own.use_node_feature_api and not settings.node_name:
        raise SetupError("a NodeFeature needs --node-name; or give --use-node-feature-api=false")
    if own.use_node_feature_api and find_spec("kubernetes") is None:
        raise SetupError("a NodeFeature needs an extra: pip install 'node-device-api[kubernetes]'")
    return settings, own


def _reloaded(tool: Tool, sources: Sources, rounds: "_Rounds") -> "_Rounds":
    try:
        new = _Rounds(*_read(tool, sources))
    except SetupError as error:
        log.error("The configuration was not reloaded, and the running one stays: %s", printable(str(error)))
        return rounds
    if new.file != rounds.file:
        rounds.remove_the_file()
    return new


class _Rounds:
    """Under one configuration."""

    def __init__(self, settings: Settings, own: LabelSettings) -> None:
        self._settings = settings
        self.own = own
        self._warnings = StandingWarnings(log)
        self._timestamp = {} if own.no_timestamp else {"nvidia.com/gfd.timestamp": str(int(time.time()))}
        self.file = Path(own.output_file) if own.output_file and not own.use_node_feature_api else None

    def label(self) -> float | None:
        """Returns how long to pause."""
        seen = self._look()
        host = read_host(self.own.machine_type_file, Kernel())
        labels = labels_of(seen.gpus, seen.cliques, host, self._settings, counts_split_gpus=True) | self._timestamp
        try:
            self._publish(labels)
        except (ApiError, OSError) as error:
            if self.own.oneshot or not isinstance(error, Conflict | DeadlineExceeded | Unavailable):
                raise SetupError(f"cannot publish the labels: {error}") from None
            self._warnings.update([*seen.problems, f"Cannot publish the labels, and will try again: {error}"])
            return _RETRY_SECONDS
        self._warnings.update(seen.problems)
        return self.own.sleep_interval

    def remove_the_file(self) -> None:
        """Unless it is meant to outlive the program."""
        if self.file and not self.own.oneshot and self.own.sleep_interval is not None:
            with contextlib.suppress(OSError):
                self.file.unlink()

    def _look(self) -> DiscoveredGpus:
        try:
            seen = discover_in_subprocess(self._settings)
        except NoDriver as error:
            if self._settings.fail_on_init_error:
                raise
            return DiscoveredGpus([], set(), [str(error)])
        is_split = any(gpu.hardware.mig_enabled and not is_excluded(gpu, self._settings) for gpu in seen.gpus)
        if self._settings.sharing.mps and is_split:
            problem = "sharing.mps cannot be used while a GPU is in MIG mode; use sharing.timeSlicing"
            if self.own.oneshot:  # A script is told. A node keeps its other labels.
                raise SetupError(problem)
            seen.problems.append(problem)
        return seen

    def _publish(self, labels: dict[str, str]) -> None:
        text = "".join(f"{key}={value}\n" for key, value in labels.items())
        if self.own.use_node_feature_api:
            from deviceapi_server.labels.node_feature import keep_node_feature

            asyncio.run(keep_node_feature(labels, self._settings.node_name, self.own))
        elif self.file:
            replace_file(self.file, text.encode(), 0o644)
        else:
            print(text, end="", flush=True)
