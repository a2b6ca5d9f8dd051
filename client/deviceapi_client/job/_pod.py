"""The job module's entry point, `this_pod`, and the `Pod` that it returns."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from deviceapi.errors import FailedPrecondition, Invalid, Unavailable
from deviceapi.internal.runtime.addresses import (
    DEFAULT_TARGET,
    READ_ONLY_FOLDER,
    READ_ONLY_TARGET,
    TARGET_VARIABLE,
    socket_path,
)
from deviceapi.internal.vocabulary import CONTAINER_ROOT_VARIABLE, SHARED_TARGET_VARIABLE
from deviceapi_client.job._devices import Device, find_devices
from deviceapi_client.job._gpus import list_gpus
from deviceapi_client.job._problems import Kind, Problem, problems_of
from deviceapi_client.job._watcher import Watcher


class Unhealthy(FailedPrecondition):
    """`require_healthy` raises this when one of the pod's devices has a problem."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)  # This lets a worker process pickle it.

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems))


class Pod:
    """This container's devices and their health. It holds no connection, so a forked child may use it too."""

    def __init__(self, path: Path, root: Path) -> None:
        self._path = path
        self.devices: tuple[Device, ...] = find_devices(list_gpus(path).values(), root)
        """This container's GPUs or MIG devices."""
        self.gds: bool = any(root.glob("dev/nvidia-fs[0-9]*"))
        """Whether it has the device nodes of GPUDirect Storage."""
        self.gdrcopy: bool = (root / "dev/gdrdrv").exists()
        """Whether it has the device node of GDRCopy."""

    def problems(self) -> list[Problem]:
        """Returns its devices' current problems, of every kind. Raises `Unavailable` if the server cannot say."""
        return list(problems_of(self.devices, list_gpus(self._path)).values())

    def require_healthy(self, *, unknown: bool = False, cordons: bool = False, gates: bool = False) -> None:
        """Raises `Unhealthy` for a fault or a failing monitor, and for each other kind of problem that is asked for."""
        kinds = _kinds(unknown, cordons, gates)
        if problems := [problem for problem in self.problems() if problem.kind in kinds]:
            raise Unhealthy(problems)

    def on_unhealthy(
        self,
        callback: Callable[[Problem], object],
        *,
        unknown: bool = False,
        cordons: bool = False,
        gates: bool = False,
    ) -> Watcher:
        """Calls back once for each problem that `require_healthy` would raise, existing ones included.

        The callback runs on a thread of its own, and not in a forked child. A restart of the server repeats nothing.
        """
        if inspect.iscoroutinefunction(callback) or not callable(callback):
            raise TypeError("on_unhealthy takes a plain function, which gets the Problem")
        try:
            inspect.signature(callback).bind(None)
        except TypeError:  # It is better to fail now than when a GPU does.
            raise TypeError("on_unhealthy's callback must take one argument, the Problem") from None
        except ValueError:
            pass  # Some built-in functions have no signature.
        return Watcher(self._path, self.devices, _kinds(unknown, cordons, gates), callback)


def this_pod(target: str | os.PathLike[str] | None = None) -> Pod:
    """Finds this container's devices. Raises `Unavailable` at once if there is no server, or else `NoDevices`.

    Args:
        target: The server's socket. By default `$NVIDIA_DEVICE_API_TARGET`, or else the one that the plugin shares
            with pods, or else the read-only or the main socket in its usual place.
    """
    usual = next((each for each in (READ_ONLY_TARGET, DEFAULT_TARGET) if socket_path(each).parent.exists()), None)
    given = target or os.environ.get(TARGET_VARIABLE) or os.environ.get(SHARED_TARGET_VARIABLE) or usual
    if given is None:
        raise Unavailable(
            "this container has no socket of the Device API; start the server with --share-api-with-pods, "
            f"or mount its read-only folder at {READ_ONLY_FOLDER}"
        )
    try:
        path = socket_path(os.fspath(given))
    except ValueError as error:
        raise Invalid(str(error)) from None
    return Pod(path, Path(os.environ.get(CONTAINER_ROOT_VARIABLE, "/")))


def _kinds(unknown: bool, cordons: bool, gates: bool) -> set[Kind]:
    wanted: dict[Kind, bool] = {"fault": True, "monitor": True, "unknown": unknown, "cordon": cordons, "gate": gates}
    return {kind for kind, is_wanted in wanted.items() if is_wanted}
