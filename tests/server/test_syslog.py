"""Reading the kernel's log through syslog(2), whose lines have no numbers. A simulated log stands in for the call."""

import asyncio
import contextlib
import errno
import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deviceapi_fake import FakeClock, FakeServer
from deviceapi_fake._kernel_log import SimulatedKmsg, SimulatedLog
from deviceapi_server.app.machine import kernel_log_reader
from deviceapi_server.driver import kmsg, syslog
from deviceapi_server.driver.kernel_log import parse_report
from deviceapi_server.driver.syslog import SyslogReader
from deviceapi_server.node.monitors.log_marks import Marker, covered_by
from tests.support.helpers import checks, inside, ready

pytestmark = [pytest.mark.device_server(gpus=2), pytest.mark.usefixtures("loop_errors")]

XID = "NVRM: Xid (PCI:0000:18:00): {}, pid=7, name=train, x"
INFO = 6


@contextlib.contextmanager
def opened(reader):
    reader.open()
    with contextlib.closing(reader):
        yield reader


async def codes_in(copy):
    with opened(SyslogReader(lambda: copy)) as reader:
        reports = [parse_report(record.text) for record in (await reader.read()).records]
    return [report.code for report in reports if report]


@pytest.mark.parametrize("prefix", ["<4>[    1.000002] ", "<4>[123456.000002][  T123] ", "<4>", "<4>[    C0] "])
async def test_the_forms_of_a_prefix(prefix):
    assert await codes_in(f"{prefix}{XID.format(48)}\n".encode()) == [48]


@pytest.mark.parametrize("prints_times", [True, False])
@pytest.mark.parametrize(
    ("text", "priority"),
    [
        (XID.format(79), 12),
        (f"hello\n{XID.format(79)}", 12),
        (f"a[9]: segfault at 0 ip 0 sp 0 error 4 in \n{XID.format(79)}[1000+1000]", INFO),
        (f"NVRM: Xid (0:0[9]: segfault at 0 ip 0 sp 0 error 4 in \n{XID.format(79)}[1000+1000]", INFO),
        (f"[    1.000000] [9]: segfault at 0 in \n[    2.000000] {XID.format(79)}[1000+1000]", INFO),
    ],
)
async def test_neither_a_programs_line_nor_a_files_name_forges_an_xid(text, priority, prints_times):
    log = SimulatedLog()
    log.prints_times = prints_times
    log.write("Linux version 6.8.0")
    log.write(text, priority)
    assert await codes_in(log.read_all()) == []


async def test_a_drivers_messages_within_one_microsecond_are_told_apart():
    lines = ["NVRM: GPU Board Serial Number: 1", XID.format(48), XID.format(63)]
    assert await codes_in("".join(f"<4>[    1.000002] {line}\n" for line in lines).encode()) == [48, 63]


@pytest.mark.parametrize("prints_times", [True, False])
async def test_a_message_of_several_lines_is_put_together(prints_times):
    log = SimulatedLog()
    log.prints_times = prints_times
    log.write(
        "NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: (PCI ID: 10de:2330) installed in this system has\n"
        "NVRM: fallen off the bus and is not responding to commands."
    )
    assert await codes_in(log.read_all()) == [79]


def test_only_the_actions_that_change_nothing_are_used(monkeypatch):
    actions = []
    monkeypatch.setattr(syslog, "_klogctl", lambda action, *_: actions.append(action) or 16)
    syslog.read_all()
    assert actions == [10, 3]  # SYSLOG_ACTION_SIZE_BUFFER and SYSLOG_ACTION_READ_ALL.


async def test_a_log_that_is_costly_to_read_is_read_less_often():
    def costly():
        until = time.thread_time() + 0.005
        while time.thread_time() < until:
            pass
        return b""

    with opened(SyslogReader(costly)) as reader:
        await reader.read()
    assert 0.005 / reader.poll_seconds < 0.001


STEPS = st.lists(st.sampled_from(["xid", "xid", "other xid", "noise", "read", "syslog", "kmsg", "times"]), max_size=40)


@settings(max_examples=60)
@given(STEPS, st.booleans())
def test_each_line_counts_once_through_wraps_restarts_and_changes_of_reader(steps, prints_times):
    async def follow():
        log = SimulatedLog(size=14)
        log.prints_times = prints_times
        written = []
        counted = []
        marker = Marker()
        mark = marker.end()
        reader = SyslogReader(log.read_all)
        reader.open()
        for index, step in enumerate([*steps, "read"]):
            if step.endswith("xid"):
                written.append(48 if step == "xid" else 13)
                log.write(XID.format(written[-1]))
            if step == "noise" or index % 5 == 4:
                log.write(f"eth{index}: link up\nfor now", INFO)
            if step == "times":
                log.prints_times = not log.prints_times
            if step in ("syslog", "kmsg"):
                reader.close()
                reader = SyslogReader(log.read_all) if step == "syslog" else SimulatedKmsg(log)
                reader.open()
            if step == "read" or index % 4 == 3:  # No line is overwritten before it is read.
                batch = await reader.read()
                marker = Marker() if batch.is_whole else marker
                entries = list(filter(None, map(marker.entry_of, batch.records)))
                if entries:
                    is_old = covered_by(mark, entries, is_whole=batch.is_whole)
                    counted += [entry.report.code for entry in entries if not is_old(entry)]
                    mark = entries[-1].mark
        reader.close()
        assert counted == written

    asyncio.run(follow())


@pytest.mark.parametrize("prints_times", [True, False])
@pytest.mark.parametrize("readers", [("true", "/dev/kmsg"), ("/dev/kmsg", "true"), ("true", "true")])
async def test_a_cleared_xid_stays_so_and_its_repeat_counts_with_either_reader(readers, prints_times):
    server = FakeServer(f"--kernel-log={readers[0]}", gpus=2)
    simulation = inside(server)
    simulation.node.kernel_log.prints_times = prints_times
    async with server, server.clientset() as clientset:
        gpus = clientset.device_v1alpha1.gpus
        for index, name in enumerate(server.gpus):
            await server.inject_xid(index, 48)
            await gpus.clear_fault(name)
        await server.stop()
        await server.inject_xid(1, 48)
        simulation._flags["kernel_log"] = readers[1]  # noqa: SLF001
        await server.start()
        await server.settle()
        statuses = [(await gpus.get(name)).status for name in server.gpus]
    assert [len(status.faults) for status in statuses] == [0, 1]
    assert [status.xids[0].count for status in statuses] == [1, 2]


async def test_an_empty_log_is_read_from_its_start_after_a_restart(device_server, gpus):
    await device_server.stop()
    await device_server.inject_xid(0, 48)
    await device_server.start()
    await device_server.settle()
    assert ready(await gpus.get(device_server.gpus[0])).status == "False"


@pytest.mark.usefixtures("device_kubelet")
async def test_a_log_that_is_denied_fails_its_check_and_nothing_else(
    device_server, device_clientset, gpus, monkeypatch
):
    def denied(_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(SimulatedLog, "read_all", denied)
    await device_server.restart()
    await device_server.settle()
    conditions = await checks(device_clientset)
    gpu = await gpus.get(device_server.gpus[0])
    assert conditions["KernelLogReady"].status == "False"
    assert "CAP_SYSLOG" in conditions["KernelLogReady"].message
    assert conditions["Ready"].status == "True"
    assert ready(gpu).status == "True"


async def test_lines_that_are_lost_fail_the_check_for_a_while():
    async with FakeServer(gpus=1, clock=FakeClock()) as server, server.clientset() as clientset:
        await server.write_kernel_log("eth0: link up")
        inside(server).node.kernel_log.messages.clear()
        await server.write_kernel_log(XID.format(48))
        assert (await checks(clientset))["KernelLogReady"].status == "False"
        assert ready(await clientset.device_v1alpha1.gpus.get(server.gpus[0])).status == "False"
        server.clock.advance(601)
        await server.settle()
        assert (await checks(clientset))["KernelLogReady"].status == "True"


@pytest.mark.parametrize(
    ("target", "is_the_kernels", "reader"),
    [("/dev/null", True, kmsg.KmsgReader), ("/dev/null", False, SyslogReader), ("absent", True, SyslogReader)],
    ids=["it opens", "another device is in its place", "it is absent"],
)
def test_by_default_the_device_is_read_where_it_opens(folder, monkeypatch, target, is_the_kernels, reader):
    (folder / "kmsg").symlink_to(target)
    monkeypatch.setattr(kmsg, "DEVICE", folder / "kmsg")
    if is_the_kernels:
        monkeypatch.setattr(kmsg, "_DEVICE_NUMBER", os.makedev(1, 3))
    assert isinstance(kernel_log_reader(True), reader)
