"""Checks that a release makes the server let go of the driver, as a reset needs, and that the GPUs then return."""

import contextlib
import re
from collections.abc import AsyncIterator
from pathlib import Path

from deviceapi.conditions import find_condition
from deviceapi.internal.vocabulary import READY
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_check._gpus import described, name_of
from deviceapi_check._results import Difference, Result, counted, failed, not_checked, passed
from deviceapi_check._server import ScratchServer

_DRIVER_NODE = re.compile(r"/dev/nvidia(?:-caps[\w-]*/)?[\w-]*(?= \(deleted\)$|$)", re.MULTILINE)


def open_driver_nodes(pid: int) -> list[str]:
    """A mapping keeps a device open as a descriptor does."""
    paths = [Path(f"/proc/{pid}/maps").read_text(errors="replace")]
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths.append(str(descriptor.readlink()))
    return sorted(set(_DRIVER_NODE.findall("\n".join(paths))))


async def check_release(server: ScratchServer) -> AsyncIterator[Result]:
    before = {gpu.spec.uuid: _readiness(gpu).status for gpu in described(server.gpus)}
    offered = _healthy_devices(server)
    held = open_driver_nodes(server.process.pid)
    gpus = server.clientset.device_v1alpha1.gpus
    # Forcing it harms no job, since only the scratch server closes its handles and nothing is reset.
    async with gpus.released(next(iter(before)), force=True, timeout=3 * server.timeout) as release:
        still_held = open_driver_nodes(server.process.pid)
    yield _judge_descriptors(held, still_held)

    def differences() -> list[Difference]:
        changed = [
            Difference(name_of(gpu), f"Ready={ready.status} ({ready.message})", f"Ready={before[gpu.spec.uuid]}")
            for gpu in server.gpus
            if gpu.spec.uuid in before and (ready := _readiness(gpu)).status != before[gpu.spec.uuid]
        ]
        if _healthy_devices(server) != offered:
            changed.append(Difference("the kubelet's healthy devices", str(_healthy_devices(server)), str(offered)))
        return changed

    def has_settled() -> bool:
        """Waiting does not end a new fault."""
        has_new_fault = any(gpu.status.faults and before.get(gpu.spec.uuid) == "True" for gpu in server.gpus)
        seen = server.informers.device_v1alpha1.gpus.resource_version
        return int(seen) >= int(release.gpu.metadata.resource_version) and (has_new_fault or not differences())

    if await server.wait_until(has_settled) and not differences():
        yield passed("return", "after the release, every GPU is as it was before")
    else:
        yield failed("return", "after the release, not every GPU is as it was before", differences())


def _judge_descriptors(held: list[str], still_held: list[str]) -> Result:
    if still_held:
        left = Difference("open device nodes", ", ".join(still_held), "none")
        return failed("release", "the server keeps the driver open during a release, so a reset would fail", [left])
    if not held:
        return not_checked("release", "the server had no /dev/nvidia* open before the release either")
    return passed("release", f"the server had {counted(len(held), 'device node')} open, and none during the release")


def _readiness(gpu: Gpu) -> Condition:
    return find_condition(gpu, READY) or Condition()


def _healthy_devices(server: ScratchServer) -> int:
    return sum(map(server.kubelet.allocatable, server.kubelet.device_lists))
