"""Recomputes what is allocatable, and its CDI specs, when the GPUs, the node's files or the settings change."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from deviceapi.internal.runtime.log_once import LogOnce
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.interface import NodeFiles
from deviceapi_server.driver.files.specs import specs_on_disk
from deviceapi_server.node.model.allocatable import Allocatable, look_at_files
from deviceapi_server.node.model.assignments import unmatched
from deviceapi_server.node.model.devices import KnownGpu
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.model.view import NodeView
from deviceapi_server.node.provisioning.cdi import has_every_spec, write_specs
from deviceapi_server.node.provisioning.competing_plugins import CompetingPlugins, describe_competitor
from deviceapi_server.system.errors import SetupError
from deviceapi_server.system.parts import Part, Statistic, failing
from deviceapi_server.system.triggers import Trigger
from deviceapi_server.system.worker import Worker

log = logging.getLogger(__name__)

# The files are polled, because their folders come and go with the driver, which would end an inotify watch.
POLL_SECONDS = 1.0

FitCheck = Callable[[Allocatable], object]
"""Raises SetupError if the settings do not fit the node. It runs on the worker thread, before any spec is written."""


class Provisioner(Part):
    """Publishes each new `Allocatable`, but only once its CDI specs are on disk for the runtime to find."""

    def __init__(
        self,
        settings: Settings,
        files_for: Callable[[Settings], NodeFiles],
        inventory: Inventory,
        competing_plugins: CompetingPlugins,
        worker: Worker,
        check_fit: FitCheck | None,
        fall_back: Callable[[SetupError], Settings],
        check_gpus: Callable[[], Awaitable[None]],
    ) -> None:
        """If the start-up settings do not fit the node, `fall_back` returns others or re-raises the error.

        `check_gpus` is awaited before the GPUs are first offered, since pods may be waiting for just that list.
        """
        self._check_gpus = check_gpus
        self._has_checked_gpus = False
        self._fall_back = fall_back
        self._settings = settings
        self._files_for = files_for
        self._inventory = inventory
        self._competing_plugins = competing_plugins
        self._worker = worker
        self._check_fit = check_fit
        self.trigger = Trigger()
        self._renewing = asyncio.Lock()
        self._warnings = LogOnce(log)
        self._other_problems: dict[str, str] = {}
        self._has_fitted = False
        self._files_have_changed: Callable[[], bool] = lambda: True
        inventory.subscribe(self._on_view_change)

    def problems(self) -> dict[str, str]:
        allocatable = self._inventory.view.allocatable
        if not allocatable or not allocatable.settings.uses_cdi:
            return self._other_problems
        return {"cdi": allocatable.cdi_problem} | self._other_problems

    def statistics(self) -> Iterator[Statistic]:
        if allocatable := self._inventory.view.allocatable:
            node = allocatable.settings.node
            enabled = allocatable.settings.enabled_auxiliaries
            yield Statistic(
                "auxiliary_device_ready",
                "Whether its device nodes exist",
                ("node", "name", "enabled"),
                {
                    (node, name, str(name in enabled).lower()): not auxiliary.problem
                    for name, auxiliary in allocatable.auxiliaries.items()
                },
            )

    async def run(self) -> None:
        """Polls for changes. Raises SetupError if the settings do not fit the node, and never have."""
        while True:
            await self.trigger.wait(POLL_SECONDS)
            async with self._renewing:
                if await self._is_outdated():
                    try:
                        await self._renew(self._settings, must_fit=not self._has_fitted)
                    except SetupError as error:
                        await self._renew(self._fall_back(error), must_fit=True)

    async def refresh(self) -> None:
        """Runs a poll now, and returns once the view has its result."""
        self.trigger.fire()
        await self.trigger.idle.wait()

    async def reconfigure(self, settings: Settings) -> None:
        """Applies new settings. Raises SetupError, and changes nothing, if they do not fit the node."""
        async with self._renewing:
            await self._renew(settings, must_fit=True)

    async def _renew(self, settings: Settings, *, must_fit: bool) -> None:
        competitor = await self._find_competitor(settings)
        if self._inventory.is_known and not self._has_checked_gpus:
            await self._check_gpus()
            self._has_checked_gpus = True
        gpus = self._inventory.view.gpus
        allocatable, self._files_have_changed = await self._worker.call(
            functools.partial(self._provision, settings, gpus, competitor, must_fit)
        )
        self._settings = settings
        self._has_fitted |= bool(allocatable.devices)
        self._inventory.set_allocatable(allocatable)
        self._warnings.update(_warnings_about(allocatable))
        self._other_problems = _problems_of(allocatable)

    async def _find_competitor(self, settings: Settings) -> Path | None:
        """Returns a competitor's socket. If we run no plugin and write no CDI specs, nothing can conflict with us."""
        return await self._competing_plugins.find() if settings.kubelet_socket or settings.uses_cdi else None

    def _on_view_change(self, old: NodeView, new: NodeView) -> None:
        if new.gpus is not old.gpus:
            self.trigger.fire()

    async def _is_outdated(self) -> bool:
        view = self._inventory.view
        allocatable = view.allocatable
        if allocatable is None or not has_every_spec(allocatable):
            return True
        if allocatable.gpus != view.gpus or allocatable.competitor != await self._find_competitor(self._settings):
            return True
        return await self._worker.call(self._files_have_changed)

    def _provision(
        self, settings: Settings, gpus: tuple[KnownGpu, ...] | None, competitor: Path | None, must_fit: bool
    ) -> tuple[Allocatable, Callable[[], bool]]:
        files = self._files_for(settings)
        fingerprint = _fingerprint(settings, files)
        allocatable = look_at_files(settings, files, gpus, competitor)
        if must_fit and self._check_fit:
            self._check_fit(allocatable)
        if settings.uses_cdi and allocatable.is_ours_to_give:
            allocatable = write_specs(allocatable, files)
        return allocatable, lambda: _fingerprint(settings, files) != fingerprint


def _fingerprint(settings: Settings, files: NodeFiles) -> object:
    return files.fingerprint(), settings.uses_cdi and specs_on_disk(settings)


def _warnings_about(allocatable: Allocatable) -> Iterator[str]:
    settings = allocatable.settings
    if allocatable.competitor:
        competitor = describe_competitor(allocatable.competitor)
        yield f"{competitor[0].upper()}{competitor[1:]}; waiting until it is removed from this node"
    hook = allocatable.hook_program
    if hook and hook.problem:
        yield hook.problem
    elif hook and hook.path != settings.cdi_hook_path:
        yield f"The host has no {settings.cdi_hook_path}, so the CDI specs run {hook.path}"
    yield from _unmatched_settings(allocatable)
    yield from _missing_device_nodes(allocatable)


def _problems_of(allocatable: Allocatable) -> dict[str, str]:
    problems = failing(
        {"settings": _unmatched_settings(allocatable), "device-nodes": _missing_device_nodes(allocatable)}
    )
    if (hook := allocatable.hook_program) and hook.is_unverified:
        problems["cdi-hook"] = (
            f"no container starts unless the host has {hook.path}, and the server cannot see whether it has; "
            "mount the host's / at /host"
        )
    # With our plugin or DRA driver, the kubelet check tells of a competitor.
    if allocatable.competitor and not (allocatable.settings.plugin_kubelet or allocatable.settings.dra):
        problems["offers"] = f"{describe_competitor(allocatable.competitor)}, so no CDI spec is written"
    return problems


def _unmatched_settings(allocatable: Allocatable) -> Iterator[str]:
    if allocatable.gpus:
        yield from unmatched(allocatable.gpus, allocatable.assignments, allocatable.settings)


def _missing_device_nodes(allocatable: Allocatable) -> Iterator[str]:
    settings = allocatable.settings
    for name in settings.enabled_auxiliaries:
        if problem := allocatable.auxiliaries[name].problem:
            yield f"{name} is enabled, but {problem}"
    for channel in settings.imex_channels:
        if channel not in allocatable.imex_channels:
            yield f"IMEX channel {channel} does not exist yet"
