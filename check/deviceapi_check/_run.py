"""Runs the checks in order, on one scratch server."""

import contextlib
import dataclasses
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

from deviceapi.errors import ApiError
from deviceapi_check import _comparison, _gpus
from deviceapi_check._allocation import AllocationCheck
from deviceapi_check._cdi import Specs, check_specs
from deviceapi_check._cuda import check_cuda
from deviceapi_check._kernel_log import check_kernel_log, why_unreadable
from deviceapi_check._memory import why_too_little_memory
from deviceapi_check._programs import ProgramFailed
from deviceapi_check._recording import record_profile
from deviceapi_check._release import check_release
from deviceapi_check._results import Result, failed, not_checked, passed
from deviceapi_check._server import ScratchServer, scratch_server, server_log
from deviceapi_check._smi import Smi, SmiReport
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.host import driver_root

CHECKS = (
    "server",
    "gpus",
    "xids",
    *_comparison.CHECKS,
    "health",
    "allocate",
    "gds",
    "gdrcopy",
    "cdi",
    "cuda",
    "release",
    "return",
    "kernel-log",
)

# A socket's path may have 107 bytes, and the scratch folder's name and the plugin's sockets take the rest.
_LONGEST_TEMPORARY_FOLDER = 45


class Run:
    """One run of every check. Each of `CHECKS` gets at least one result, whatever goes wrong."""

    def __init__(self, settings: Settings, timeout: float, *, records: bool) -> None:
        self._unreadable_log = why_unreadable(settings.kernel_log)
        self._settings = dataclasses.replace(settings, kernel_log=False) if self._unreadable_log else settings
        self._timeout = timeout
        self._records = records
        self.profile = ""
        """The node as a profile for the fake server, if that was asked for and a GPU was found."""
        self.server_log: list[str] = []

    async def results(self) -> AsyncGenerator[Result, None]:
        remaining = list(CHECKS)
        parent = tempfile.gettempdir()
        if len(parent.encode()) > _LONGEST_TEMPORARY_FOLDER:
            parent = "/tmp"
        with tempfile.TemporaryDirectory(prefix="device-check-", dir=parent) as name:
            async with contextlib.aclosing(self._on_a_server(Path(name))) as results:
                async for result in results:
                    if result.check in remaining:
                        remaining.remove(result.check)
                    yield result
            self.server_log = server_log(Path(name))
        for check in remaining:
            yield not_checked(check, "an earlier check stands in the way")

    async def _on_a_server(self, scratch: Path) -> AsyncGenerator[Result, None]:
        if reason := why_too_little_memory():
            yield not_checked("server", reason)
            return
        try:
            async with scratch_server(self._settings, scratch, self._timeout) as server:
                try:
                    async for result in self._check(server):
                        yield result
                except (ApiError, OSError) as error:
                    server.check_running()
                    yield failed("server", str(error))
        except ProgramFailed as error:
            yield failed("server", str(error))

    async def _check(self, server: ScratchServer) -> AsyncIterator[Result]:
        if not await server.wait_until(server.has_discovered):
            yield failed("server", server.problem("DriverReady") or "it has not reported on the driver")
            return
        gpus = _gpus.described(server.gpus)
        driver = f"driver {gpus[0].status.hardware.driver_version}" if gpus else "the driver"
        yield passed("server", f"the real server runs, and {driver} answers")

        async for result in self._check_what_it_reports(server):
            yield result
        if not gpus:
            return
        if self._records:
            self.profile = await record_profile(server)
        yield _gpus.check_health(server)

        allocation = AllocationCheck(server)
        async for result in allocation.run():
            yield result
        specs = Specs(server.scratch / "cdi")
        granted = [name for names in allocation.granted.values() for name in names]
        for result in check_specs(specs, granted, server.settings, server.problem("CDIReady") or ""):
            yield result
        for result in await check_cuda(server, allocation, specs):
            yield result

        async for result in check_release(server):
            yield result
        yield not_checked("kernel-log", self._unreadable_log) if self._unreadable_log else check_kernel_log(server)

    async def _check_what_it_reports(self, server: ScratchServer) -> AsyncIterator[Result]:
        smi = Smi.find(driver_root(server.settings).mounted_at, server.scratch, server.timeout)
        report: SmiReport | None = None
        without_report = not_checked("", "there is no nvidia-smi in the driver root or on the PATH")
        try:
            report = await smi.report() if smi else None
        except ProgramFailed as error:
            without_report = failed("", str(error))
        for result in (*_gpus.check_discovery(server, report), *_gpus.check_xids(server)):
            yield result
        if smi and report:
            async for result in _comparison.compare_with_smi(server, smi, report):
                yield result
        else:
            for check in _comparison.CHECKS:
                yield dataclasses.replace(without_report, check=check)
