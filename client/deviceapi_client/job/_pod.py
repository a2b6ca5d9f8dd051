"""The job module's entry point, `this_pod`, and the `Pod` that it returns."""

import contextlib
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from deviceapi.errors import FailedPrecondition, Invalid
from deviceapi.internal.codec.event_notes import check_report
from deviceapi.internal.runtime.arguments import check_int, check_text, check_type
from deviceapi.internal.vocabulary import CONTAINER_ROOT_VARIABLE
from deviceapi.wire.device_v1alpha1 import EventNote
from deviceapi_client.job._cuda_order import CudaOrder, UnknownOrder
from deviceapi_client.job._devices import Device, NoDevices, find_devices, reaches_other_gpus
from deviceapi_client.job._gpus import add_event, list_gpus
from deviceapi_client.job._problems import Kind, Problem, problems_of
from deviceapi_client.job._sockets import find_sockets
from deviceapi_client.job._watcher import Watcher


class Unhealthy(FailedPrecondition):
    """`require_healthy` raises this when one of the pod's devices has a problem."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = tuple(problems)
        """The problems that caused this error."""
        super().__init__(self.problems)  # This lets a worker process pickle it.

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems))


class Pod:
    """This container's devices and their health. It holds no connection, so a forked child may use it too."""

    def __init__(self, sockets: Sequence[Path], root: Path) -> None:
        gpus = {path: list(list_gpus(path).values()) for path in sockets}
        self._sockets = find_devices(gpus, root)
        self.devices: tuple[Device, ...] = tuple(self._sockets)
        """This container's GPUs or MIG devices."""
        addresses = {gpu.metadata.name: gpu.status.hardware.pci_address for shown in gpus.values() for gpu in shown}
        self._cuda = CudaOrder(self.devices, addresses, reaches_others=reaches_other_gpus(self.devices, root))
        self.gds: bool = any(root.glob("dev/nvidia-fs[0-9]*"))
        """Whether it has the device nodes of GPUDirect Storage."""
        self.gdrcopy: bool = (root / "dev/gdrdrv").exists()
        """Whether it has the device node of GDRCopy."""

    def device(self, ordinal: int) -> Device:
        """Returns the device that CUDA numbers so in this process, as in `cuda:0`.

        Raises `NoDevices` if there is none of that number, and `UnknownOrder` if CUDA's order cannot be told.
        """
        check_int("ordinal", ordinal)
        visible = self._cuda.visible()
        if not 0 <= ordinal < len(visible):
            raise NoDevices(f"there is no cuda:{ordinal}, since CUDA shows this process {len(visible)} of its devices")
        return visible[ordinal]

    def problems(self) -> list[Problem]:
        """Returns the current problems of the devices that this process can use. Raises `Unavailable` if unknown."""
        by_socket = self._in_use_by_socket().items()
        return [problem for path, devices in by_socket for problem in problems_of(devices, list_gpus(path)).values()]

    def require_healthy(
        self, *, unknown: bool = False, cordons: bool = False, gates: bool = False, warnings: bool = False
    ) -> None:
        """Raises `Unhealthy` for a fault or a failing monitor, and for each other kind of problem that is asked for."""
        kinds = _kinds(unknown, cordons, gates, warnings)
        if problems := [problem for problem in self.problems() if problem.kind in kinds]:
            raise Unhealthy(problems)

    def on_unhealthy(
        self,
        callback: Callable[[Problem], object],
        *,
        unknown: bool = False,
        cordons: bool = False,
        gates: bool = False,
        warnings: bool = False,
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
        return Watcher(self._in_use_by_socket(), _kinds(unknown, cordons, gates, warnings), callback)

    def report(self, reason: str, *, device: Device | int | None = None, message: str = "") -> None:
        """Records that one of this pod's GPUs is suspect. That is evidence, and takes nothing out of service.

        Raises `Unavailable` if the server is away, or if the pod has reported too often.

        Args:
            reason: What was seen, in one word such as NanLoss.
            device: One of `devices`, or CUDA's number for it. It may be left out if this process can use only one.
            message: Up to 512 bytes of any text.
        """
        check_text("reason", reason)
        check_text("message", message)
        check_type("device", device, (Device, int, type(None)), "one of pod.devices, or CUDA's number for it")
        reason, message = (text.encode(errors="backslashreplace").decode() for text in (reason, message))
        note = EventNote(reason=reason, message=message)
        check_report(note)
        suspect = self._suspect(device)
        add_event(self._sockets[suspect], suspect.gpu_uuid, note)

    def _suspect(self, device: Device | int | None) -> Device:
        if isinstance(device, int):
            return self.device(device)
        if device is None:
            device, *others = self._in_use()
            if others:
                raise Invalid(f"this process can use {len(others) + 1} devices, so say which with device=")
        if device not in self._sockets:
            raise NoDevices(f"{device.uuid} is not one of this container's devices")
        return device

    def _in_use(self) -> Sequence[Device]:
        """All count where it is unknown which CUDA shows, and in a process that has hidden them, such as a launcher."""
        with contextlib.suppress(UnknownOrder):
            visible = self._cuda.visible()
            return [device for device in self.devices if device in visible] or self.devices
        return self.devices

    def _in_use_by_socket(self) -> dict[Path, list[Device]]:
        grouped: dict[Path, list[Device]] = {}
        for device in self._in_use():
            grouped.setdefault(self._sockets[device], []).append(device)
        return grouped


def this_pod(target: str | os.PathLike[str] | None = None) -> Pod:
    """Finds this container's devices. Raises `Unavailable` at once if there is no server, or else `NoDevices`.

    Args:
        target: The server's socket. By default the container's own, or else `$NVIDIA_DEVICE_API_TARGET`, or else the
            read-only or the main socket in its usual place.
    """
    root = Path(os.environ.get(CONTAINER_ROOT_VARIABLE, "/"))
    return Pod(find_sockets(target, root), root)


def _kinds(unknown: bool, cordons: bool, gates: bool, warnings: bool) -> set[Kind]:
    asked: dict[Kind, bool] = {"unknown": unknown, "cordon": cordons, "gate": gates, "warning": warnings}
    return {"fault", "monitor", *(kind for kind, is_asked in asked.items() if is_asked)}
