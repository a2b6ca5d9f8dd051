"""What the server makes of the kernel's log. The lines are ours, in the forms that the driver's source has."""

import os
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceapi.v1alpha1 import ReleaseOutcome, ReleaseTerms
from deviceapi_client import Clientset
from deviceapi_fake import FakeServer
from deviceapi_server.driver.interface import Xid
from deviceapi_server.driver.kernel_log import escaped, parse_report
from deviceapi_server.driver.kmsg import parse_record
from tests.support.helpers import checks, inside, ready, until

pytestmark = [pytest.mark.device_server(gpus=2), pytest.mark.usefixtures("loop_errors")]

NVLINK = "RLW_RXPIPE {} XC0 i0 Link 03 (0x004001C6 0x0000000a 0x00000000 0x00000000 0x00000000 0x00000000)"
SXID = "nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): {}, {}, Link 28 MC TS crumbstore"


def report_in(text):
    """By way of the kernel's escaping."""
    return parse_report(escaped(text.encode()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NVRM: Xid (PCI:0000:3b:00): 48, pid=7, name=python, An uncorrectable error", ("0000:3b:00", 48)),
        ("NVRM: Xid (0000:3B:00): 13, Graphics Exception", ("0000:3b:00", 13)),
        ("NVRM: Xid (PCI:00000009:01:00.0): 119, pid='<unknown>', name=<unknown>, Timeout", ("0009:01:00", 119)),
        ("NVRM: Xid (PCI:10000:01:00): 79, GPU has fallen off the bus.", ("10000:01:00", 79)),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", ("0000:3b:00", 79)),
        ("NVRM: GPU at 0000:3b:00.0 has fallen off the bus.", ("0000:3b:00", 79)),
        (
            "NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: (PCI ID: 10de:2330) installed in this system has\n"
            "NVRM: fallen off the bus and is not responding to commands.",
            ("0000:3b:00", 79),
        ),
        (
            "NVRM: The NVIDIA GPU 0000:3b:00.0 (PCI ID: 10de:2330) installed in this\n"
            "NVRM: system has fallen off the bus and is not responding to commands.",
            ("0000:3b:00", 79),
        ),
        ("nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 26006, SOE HALTED", ("0000:c4:00", 26006)),
        ("nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 26006, SOE HALT data[0] = 0x0", None),
        (SXID.format(12028, "Severity 1 Engine instance 28"), None),
        (SXID.format(12028, "Non-fatal"), ("0000:c4:00", 12028)),
        (SXID.format(12028, "Data {0x00000000}"), None),
        ("NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:2168)", ("0000:3b:00", 0)),
        ("pcieport 0000:3a:00.0: AER: Uncorrectable (Fatal) error message received from 0000:5e:00.0", None),
        ("nvidia 0000:3b:00.0: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction Layer", None),
        ("nvidia 0000:3b:00.0: AER: can't recover (no error_detected callback)", None),
        ("NVRM: GPU at PCI:0000:3b:00: GPU-5d1f", None),
        ("audit: comm=NVRM: Xid (PCI:0000:3b:00): 79, x", None),
    ],
)
def test_the_forms_of_a_line(text, expected):
    assert ((report := report_in(text)) and report[:2]) == expected


PIECES = [
    "\n",
    "\\x0a",
    ", ",
    "): 79,",
    "NVRM: ",
    "Xid (0:0): ",
    " Fatal ",
    " Nonfatal ",
    "XC0 i0 ",
    "Link 1",
    ";",
    " (",
]
NAMES = (st.text() | st.lists(st.sampled_from(PIECES)).map("".join)).map(
    lambda name: name.encode()[:15].decode(errors="ignore")
)


@given(NAMES, st.integers(1, 200), st.sampled_from(["Fatal", "Nonfatal", None]), st.sampled_from([None, 0, 13]))
def test_a_processs_name_neither_forges_nor_hides_anything(name, code, mark, instance):
    place = "PCI:0000:3b:00" + ("" if instance is None else f" GPU-I:{instance:02}")
    ending = f", {NVLINK.format(mark)}" if mark else ""
    report = report_in(f"NVRM: Xid ({place}): {code}, pid=41, name={name}{ending}")
    is_fatal = mark == "Fatal" if mark and 144 <= code <= 150 else None
    assert (*report[:2], report.is_fatal, report.gpu_instance_id) == ("0000:3b:00", code, is_fatal, instance)
    assert report.line.isprintable()


@given(NAMES, st.sampled_from(["[41]: segfault at 0 ip 0", ": page allocation failure", " invoked oom-killer: x"]))
def test_nor_does_it_in_a_line_that_begins_with_it(name, rest):
    assert report_in(name + rest) is None


@given(st.binary(max_size=60) | st.from_regex(rb"\d+,\d+,\d+,-;NVRM: Xid \(00:01\): \d+,", fullmatch=True))
def test_no_bytes_break_the_parser(line):
    report = (record := parse_record(line)) and parse_report(record.text)
    assert not report or b"NVRM" in line


def test_a_carriage_return_hides_no_mark():
    line = f"4,5,1,-;NVRM: Xid (PCI:0000:3b:00): 145, {NVLINK.format('Nonfatal')}\r"
    assert parse_report(parse_record(line.encode()).text).is_fatal is False


def test_what_a_program_writes_to_the_log_is_not_the_kernels():
    assert parse_record(b"12,5,1,-;NVRM: Xid (PCI:0000:3b:00): 79, x") == (5, 1, "")


@pytest.fixture
def name(device_server):
    return device_server.gpus[0]


@pytest.fixture
async def slot(gpus, name):
    return (await gpus.get(name)).status.hardware.pci_address.removesuffix(".0")


async def counts(gpus, name):
    return {each.code: each.count for each in (await gpus.get(name)).status.xids}


async def test_an_xid_heard_both_ways_counts_once_and_its_event_has_the_line(device_server, gpus, name, slot):
    for _ in range(3):
        await device_server.inject_xid(0, 31, message="pid=7, name=train\x1b[2J, MMU Fault")
    await device_server.inject_xid(0, 79)
    await device_server.write_kernel_log(f"NVRM: GPU {slot}.0: GPU has fallen off the bus.")
    assert await counts(gpus, name) == {31: 3, 79: 1}
    first, second = await gpus.events(name)
    assert first.count == 3
    assert second.count == 1
    assert first.message.endswith(f"NVRM: Xid (PCI:{slot}): 31, pid=7, name=train\\x1b[2J, MMU Fault")


@pytest.mark.device_server(profile="a100-mig", gpus=1)
@pytest.mark.parametrize("is_the_line_first", [False, True])
async def test_a_line_that_names_no_mig_instance_takes_that_of_nvmls_event(
    device_server, gpus, name, slot, is_the_line_first
):
    node, reader = inside(device_server).node, inside(device_server).running.log_reader
    third = node.gpus[name].mig_devices[2]
    event = Xid(name, 109, third.gpu_instance_id, third.compute_instance_id)
    if is_the_line_first:
        node.write_kernel_log(f"NVRM: Xid (PCI:{slot}): 109, x")
        reader.trigger.fire()
        await until(lambda: reader._marker.end().checksums)  # noqa: SLF001
        for listener in node.listeners:
            listener.put(event)
    else:
        await device_server.inject_xid(0, 109, mig=2, message="x")
    await device_server.settle()
    status = (await gpus.get(name)).status
    assert [fault.mig_uuid for fault in status.faults] == [third.uuid]
    assert [(each.count, each.line) for each in status.xids] == [(1, f"NVRM: Xid (PCI:{slot}): 109, x")]


@pytest.mark.device_server(profile="a100-mig", gpus=1)
@pytest.mark.parametrize("mig", [None, 2])
@pytest.mark.parametrize(("mark", "actions"), [("Nonfatal", []), ("Fatal", ["COMPONENT_RESET"])])
async def test_an_nvlink_xids_mark_counts_in_mig_mode_too(device_server, gpus, name, mig, mark, actions):
    await device_server.inject_xid(0, 145, mig=mig, message=NVLINK.format(mark))
    status = (await gpus.get(name)).status
    assert [fault.recommended_action for fault in status.faults] == actions
    assert [each.count for each in status.xids] == [1]


@pytest.mark.device_server(profile="a100-mig", gpus=1)
@pytest.mark.parametrize(("instance", "healthy"), [("", 0), (" GPU-I:03 GPU-CI:00", 6)])
async def test_with_no_event_a_line_alone_says_what_is_out(device_server, gpus, name, slot, instance, healthy):
    await device_server.write_kernel_log(f"NVRM: Xid (PCI:{slot}{instance}): 109, x")
    assert sum(mig.healthy for mig in (await gpus.get(name)).status.hardware.mig_devices) == healthy


async def test_an_xid_during_another_gpus_release_is_heard(device_server, gpus, name):
    async with gpus.released(device_server.gpus[1], force=True):
        await device_server.inject_xid(0, 48)
        assert ready(await gpus.get(name)).status == "False"
    assert await counts(gpus, name) == {48: 1}


async def test_an_xid_while_the_server_is_down_is_heard_once_and_never_after_a_clear(device_server, gpus, name):
    await device_server.inject_xid(1, 13)
    await device_server.stop()
    await device_server.inject_xid(0, 119)
    for _ in range(2):
        await device_server.start()
        await device_server.settle()
        assert ready(await gpus.get(name)).reason == "XidError"
        await device_server.stop()
    await device_server.start()
    await gpus.clear_fault(name)
    await device_server.restart()
    await device_server.settle()
    assert ready(await gpus.get(name)).status == "True"
    assert [await counts(gpus, each) for each in device_server.gpus] == [{119: 1}, {13: 1}]


async def test_an_xid_from_before_a_reset_does_not_outlive_it(device_server, gpus, name):
    await gpus.begin_release(name, ReleaseTerms(id="mine", timeout=timedelta(minutes=5), force=True))
    inside(device_server).node.raise_xid(0, 48)
    await gpus.end_release(name, ReleaseOutcome(id="mine", reset=True))
    await device_server.restart()
    await device_server.settle()
    assert ready(await gpus.get(name)).status == "True"
    assert await counts(gpus, name) == {48: 1}


async def test_after_a_reboot_the_log_is_read_from_its_start(device_server, gpus, name):
    await device_server.inject_xid(0, 13)
    await device_server.stop()
    inside(device_server).node.reboot()
    await device_server.inject_xid(0, 62)
    await device_server.start()
    await device_server.settle()
    assert await counts(gpus, name) == {62: 1}


async def test_with_no_position_the_log_is_read_from_its_end():
    server = FakeServer(gpus=1)
    inside(server).node.raise_xid(0, 48)
    async with server, server.clientset() as clientset:
        await server.inject_xid(0, 13)
        assert await counts(clientset.device_v1alpha1.gpus, server.gpus[0]) == {13: 1}


@pytest.mark.parametrize(("mark", "action"), [("Fatal", "COMPONENT_RESET"), ("Nonfatal", "")])
@pytest.mark.parametrize(("link", "ending"), [("03", ""), ("-1", "\n")])
async def test_an_nvlink_errors_mark_decides(device_server, gpus, name, mark, action, link, ending):
    await device_server.inject_xid(0, 145, message=NVLINK.format(mark).replace("Link 03", f"Link {link}") + ending)
    assert (await gpus.get(name)).status.recommended_action == action
    assert await counts(gpus, name) == {145: 1}


async def test_sxids_go_on_the_node_and_a_fatal_one_takes_its_gpus_out_until_a_reboot(
    device_server, device_clientset, device_kubelet
):
    for line in (SXID.format(12028, "Non-fatal"), SXID.format(12028, "Non-fatal"), SXID.format(20034, "Fatal")):
        await device_server.write_kernel_log(line)
    await device_server.restart()
    await device_server.settle()
    (node,) = (await device_clientset.device_v1alpha1.gpu_nodes.list()).items
    assert [(each.code, each.count, each.fatal) for each in node.status.sxids] == [(12028, 2, False), (20034, 1, True)]
    assert (await checks(device_clientset))["NvSwitchReady"].status == "False"
    assert ready(node).status == "True"
    assert device_kubelet.allocatable() == 0
    await device_server.reboot()
    await device_server.settle()
    assert device_kubelet.allocatable() == 2
    assert "NvSwitchReady" not in await checks(device_clientset)


@pytest.mark.parametrize("create", [os.mkfifo, os.mknod], ids=["a pipe", "a file"])
async def test_the_real_server_waits_for_a_log_and_takes_its_lines_in_pieces(node, processes, create):
    async def check_is(status):
        return (await checks(clientset))["KernelLogReady"].status == status

    node.install()
    await node.serve(f"--kernel-log={(path := processes.folder / 'kmsg')}")
    async with Clientset(processes.target) as clientset:
        await until(lambda: check_is("False"))
        create(path)
        await until(lambda: check_is("True"))
        with path.open("ab", buffering=0) as log:
            log.write(b"4,1,9,-;NVRM: Xid (PCI:0000:f0:00): 13, x\n SUBSYSTEM=pci\n4,2,9,-;NVRM: Xid (PCI:0000:f")
            await clientset.device_v1alpha1.gpus.wait_for(node.uuids[0], lambda gpu: gpu.status.xids)
            log.write(b"1:00): 119, \xff\n")
            await clientset.device_v1alpha1.gpus.wait_for(node.uuids[1], condition="Ready", status="False")


async def test_an_xid_that_was_logged_before_a_reload_while_the_server_was_down_is_cured(device_server, gpus, name):
    await device_server.stop()
    await device_server.inject_xid(0, 119)
    await device_server.inject_xid(1, 48)
    await device_server.reload_driver()
    await device_server.start()
    await device_server.settle()
    assert [ready(await gpus.get(each)).status for each in device_server.gpus] == ["True", "False"]
    assert await counts(gpus, name) == {119: 1}
    await device_server.inject_xid(0, 119)
    assert ready(await gpus.get(name)).status == "False"


async def test_an_xid_after_a_clear_is_no_second_hearing_of_the_last(device_server, gpus, name, slot):
    await device_server.inject_xid(0, 79)
    await gpus.clear_fault(name)
    await device_server.write_kernel_log(f"NVRM: GPU {slot}.0: GPU has fallen off the bus.")
    assert ready(await gpus.get(name)).status == "False"
    assert await counts(gpus, name) == {79: 2}


async def test_a_file_is_followed_through_rotations_and_another_format_fails_the_check(node, processes):
    def line(index):
        return f"4,{index},9,-;NVRM: Xid (PCI:0000:f{index}:00): 48, {'x' * (9 - index)}\n"

    node.install()
    (path := processes.folder / "kmsg").touch()
    await node.serve(f"--kernel-log={path}")
    async with Clientset(processes.target) as clientset:
        for index, uuid in enumerate(node.uuids[:3]):
            if index == 2:
                path.rename(path.with_suffix(".1"))
            path.write_text(line(index))
            await clientset.device_v1alpha1.gpus.wait_for(uuid, condition="Ready", status="False")
        path.write_text("[ 9.1] NVRM: Xid\n")
        (name,) = [each.key for each in (await clientset.device_v1alpha1.gpu_nodes.list()).items]
        await clientset.device_v1alpha1.gpu_nodes.wait_for(
            name, condition="device.nvidia.com/KernelLogReady", status="False"
        )
