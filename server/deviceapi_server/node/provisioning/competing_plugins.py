"""Finds another device plugin or DRA driver that offers this node's GPUs."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from deviceapi.internal.runtime.sockets import call_once
from deviceapi_server.node.model.claims import DRIVER
from deviceapi_server.system.folders import names_in
from deviceapi_server.system.sockets import Identity, identity, is_served

_GPU_SOCKET = re.compile(r"nvidia-(gpu|gpu\.shared|mig-.+)(\.\d)?\.sock")
_CALL_SECONDS = 0.5


def describe_competitor(competitor: Path) -> str:
    return f"another {'DRA driver' if is_dra_driver(competitor) else 'device plugin'} serves {competitor}"


def is_dra_driver(competitor: Path) -> bool:
    return not _GPU_SOCKET.fullmatch(competitor.name)


class CompetingPlugins:
    """Scans the kubelet's folders for a live socket of another GPU plugin or DRA driver.

    Use it only on the event loop, where our own sockets are created and removed, so that none is taken for a
    competitor's.
    """

    def __init__(self, plugins_folder: Path | None, registry: Path | None) -> None:
        self._folder = plugins_folder
        self._registry = registry
        self._drivers: dict[Identity | None, str] = {}
        self._ours: set[Identity] = set()

    @contextlib.contextmanager
    def ignoring(self, ours: Identity) -> Iterator[None]:
        """Marks a socket as ours for the duration of the block."""
        self._ours.add(ours)
        try:
            yield
        finally:
            self._ours.remove(ours)

    async def find(self) -> Path | None:
        """Returns a competitor's socket, if any. A DRA driver is reported first, since it owns the ResourceSlices."""
        for path in self._others_in(self._registry, lambda _: True):
            if await self._driver_name_at(path) == DRIVER and is_served(path):
                return path
        return next(filter(is_served, self._others_in(self._folder, _GPU_SOCKET.fullmatch)), None)

    def _others_in(self, folder: Path | None, is_wanted: Callable[[str], object]) -> list[Path]:
        paths = [folder / name for name in names_in(folder) if is_wanted(name)] if folder else []
        return [path for path in paths if identity(path) not in self._ours]

    async def _driver_name_at(self, path: Path) -> str:
        """Returns the name of the driver behind a registry socket, which may also be a storage driver's.

        The result is cached, unless the call timed out.
        """
        if path.name.startswith(DRIVER):
            return DRIVER
        socket = identity(path)
        if socket not in self._drivers and is_served(path):
            from deviceapi.wire.dra_v1 import PluginInfo

            try:
                answer = await call_once(path, "/pluginregistration.Registration/GetInfo", b"", _CALL_SECONDS)
                self._drivers[socket] = PluginInfo.FromString(answer).name
            except (grpc.aio.AioRpcError, DecodeError) as error:
                if isinstance(error, DecodeError) or error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    self._drivers[socket] = ""
        return self._drivers.get(socket, "")
