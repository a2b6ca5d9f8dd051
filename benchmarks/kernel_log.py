"""What an idle server spends on a full kernel log. Without the right to read this machine's, it reports nothing."""

import asyncio
import contextlib
import statistics
import sys

from benchmarks.common import Figures, cpu_seconds, report, scratch
from benchmarks.kernel_log_server import full_log
from benchmarks.plugin import cube_mesh
from deviceapi_check._kernel_log import why_unreadable
from deviceapi_client import Clientset
from deviceapi_fake import FakeKubelet
from deviceapi_server.driver.syslog import SyslogReader
from tests.support.nvml import StubNode, build_stub

SIZES_KIB = (0, 256, 2048)
_SECONDS = 240  # A large log is read only about once a minute.


async def idle_share(kib: int) -> float:
    """As in the plugin's benchmark, with 10 watchers and a pod. With a size of 0 the log is not read."""
    with scratch() as processes:
        node = StubNode(processes, build_stub(processes.folder))
        node.describe(cube_mesh())
        node.install()
        async with contextlib.AsyncExitStack() as stack:
            kubelet = await stack.enter_async_context(FakeKubelet(processes.kubelet_socket))
            clientset = await stack.enter_async_context(Clientset(processes.target))
            prefix = [sys.executable, "-c", f"from benchmarks.kernel_log_server import serve; serve({kib})"]
            server = await node.serve(f"--kernel-log={bool(kib)}", prefix=prefix)
            await kubelet.wait_for_allocatable(8)
            await kubelet.admit("holder")
            for _ in range(10):
                await stack.enter_async_context(clientset.device_v1alpha1.gpus.watch())
            await asyncio.sleep(5)
            used = cpu_seconds(server.pid)
            await asyncio.sleep(_SECONDS)
            return (cpu_seconds(server.pid) - used) / _SECONDS * 100


async def measure() -> Figures:
    if why_unreadable(True):
        return {}
    shares = await asyncio.gather(*map(idle_share, SIZES_KIB))
    figures = {f"{kib} %": share for kib, share in zip(SIZES_KIB, shares, strict=True)}
    for kib in SIZES_KIB[1:]:
        reader = SyslogReader(full_log(kib))
        reader.open()
        polls = []
        for _ in range(5):
            await reader.read()
            polls.append(reader.poll_seconds)
        reader.close()
        figures[f"{kib} s"] = statistics.median(polls)
    return figures


if __name__ == "__main__":
    report(asyncio.run(measure()))
