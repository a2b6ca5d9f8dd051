"""Which GPU is a process's own, what it hears of that GPU, and what it can say of it."""

import os
import queue
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.health import Scope, findings
from deviceapi_client.job import NoDevices, Unhealthy, UnknownOrder, this_pod
from deviceapi_fake import FakePod, FakeServer
from tests.support.helpers import condition

DEVICE_JOB = Path(sys.executable).with_name("device-job")
SLICE = "nvidia.com/mig-1g.5gb"


async def advance(fake, seconds):
    fake.server.clock.advance(seconds)
    await fake.server.settle()


def numbering(pod):
    """The index on the node of cuda:0, cuda:1 and so on."""
    indexes = []
    while True:
        try:
            indexes.append(pod.device(len(indexes)).index)
        except NoDevices:
            return ",".join(indexes)


@pytest.mark.device_server(gpus=4)
@pytest.mark.device_pod(4)
def test_ordinals_follow_cudas_rules(device_pod, monkeypatch):
    pod = this_pod()
    assert numbering(pod) == "0,1,2,3"
    for visible, expected in {
        "2": "2",
        "3, 1": "3,1",
        "0,2,-1,1": "0,2",
        "1,7,2": "1",
        "1,1": "",
        "": "",
        "NoDevFiles": "",
        f"{device_pod.gpus[3]},{device_pod.gpus[1][:12]}": "3,1",
        "GPU-": "",
    }.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert numbering(pod) == expected, visible


def test_unlike_gpus_have_an_order_only_by_the_bus(tmp_path, monkeypatch):
    gpus = "{product: NVIDIA L4, pciAddress: '0000:b1:00.0'}, {product: NVIDIA A10, pciAddress: '0000:31:00.0'}"
    (profile := tmp_path / "node.yaml").write_text(f"gpus: [{gpus}]")
    with FakePod(2, server=FakeServer(profile=profile)):
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
        with pytest.raises(UnknownOrder, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
            this_pod().device(0)
        monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        assert this_pod().device(0).product == "NVIDIA A10"


@pytest.mark.device_server("--mig-strategy=mixed", profile="a100-mig")
@pytest.mark.device_pod({SLICE: 2})
def test_one_of_several_mig_devices_must_be_named(device_pod, monkeypatch):
    pod = this_pod()
    with pytest.raises(UnknownOrder, match="MIG"):
        pod.device(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", pod.devices[1].uuid)
    assert pod.device(0) == pod.devices[1]


def test_a_privileged_container_cannot_count_and_so_hears_of_all_its_gpus(device_pod, monkeypatch):
    for minor in range(8):
        Path(os.environ["DEVICE_API_CONTAINER_ROOT"], f"dev/nvidia{minor}").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    device_pod.inject_xid(48)
    with pytest.raises(UnknownOrder, match="GPUs that it was not given"):
        this_pod().device(0)
    assert [problem.xid for problem in this_pod().problems()] == [48]


@pytest.mark.device_pod(2)
def test_a_confined_worker_is_stopped_only_by_its_own_gpu(device_pod, monkeypatch):
    pod, heard = this_pod(), queue.SimpleQueue()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pod.on_unhealthy(heard.put):
        device_pod.inject_xid(48, gpu=0)
        pod.require_healthy()
        device_pod.inject_xid(79, gpu=1)
        assert heard.get(timeout=30).xid == 79


@pytest.mark.parametrize("flag", ["--device-list-strategy=envvar", "--device-list-strategy=cdi-cri", "--dra"])
def test_a_container_with_two_resources_has_the_devices_of_both(flag):
    server = FakeServer(flag, "--mig-strategy=mixed", profile="a100-mig")
    with FakePod({SLICE: 1, "nvidia.com/mig-3g.20gb": 1}, server=server) as fake:
        profiles = {device.mig_profile for device in this_pod().devices}
        # NVIDIA_VISIBLE_DEVICES has room for only one resource's.
        assert profiles == ({"3g.20gb"} if "envvar" in flag else {"1g.5gb", "3g.20gb"})
        for gpu in range(len(fake.gpus)):
            fake.inject_xid(79, gpu=gpu)
        assert {device for problem in this_pod().problems() for device in problem.devices} == set(this_pod().devices)


@pytest.mark.device_server(gpus=2)
@pytest.mark.device_pod(2)
def test_warnings_count_only_on_request(device_pod):
    pod, heard = this_pod(), queue.SimpleQueue()
    with pod.on_unhealthy(heard.put, warnings=True):
        device_pod.run(device_pod.server.set_nic("mlx5_0", state="Down"))
        assert heard.get(timeout=30).reason == "NicDown"
        device_pod.run(device_pod.server.set_vitals(0, thermal_slowdown=True))
        device_pod.run(advance(device_pod, 900))
        assert "too hot" in heard.get(timeout=30).message
    assert [(problem.kind, problem.devices) for problem in pod.problems()] == [("warning", (pod.device(0),))]
    pod.require_healthy(cordons=True, unknown=True)
    with pytest.raises(Unhealthy, match="mlx5_0"):
        pod.require_healthy(warnings=True)


@pytest.mark.device_pod(2)
def test_a_fault_of_the_node_is_one_problem(device_pod):
    nodes = device_pod.clientset.device_v1alpha1.gpu_nodes
    device_pod.run(nodes.set_condition("fake-node", condition("CoolingReady", False, reason="Leak")))
    device_pod.run(device_pod.server.settle())
    (problem,) = this_pod().problems()
    assert (problem.kind, problem.reason, problem.scope) == ("monitor", "Leak", Scope.NODE)
    assert problem.devices == this_pod().devices


def reports(fake):
    return fake.run(fake.clientset.device_v1alpha1.events.list(field_selector="reason=JobReport")).items


@pytest.mark.parametrize("flags", [(), ("--dra",)])
def test_a_report_is_signed_by_the_server_and_takes_nothing_out(flags):
    with FakePod(2, server=FakeServer(*flags, gpus=2)) as fake:
        text = 'loss is "nan"\n\x1b[2J at step 7 ☃'
        this_pod().report("XidError", device=1, message=text)
        (event,) = reports(fake)
        assert event.object_name == fake.gpus[1]
        assert event.writer == "pod default/job"
        assert event.message == f"XidError: {text}"
        assert (event.report.reason, event.report.holder.pod) == ("XidError", "job")
        assert event.report.holder.pod_uid
        assert findings(fake.run(fake.clientset.device_v1alpha1.gpus.get(fake.gpus[1]))) == []


@pytest.mark.device_pod(2)
def test_a_report_is_limited_in_size_and_rate(device_pod):
    pod = this_pod()
    for arguments, error in (({"device": 0, "message": "é" * 257}, "limit is 512"), ({}, "say which with device=")):
        with pytest.raises(errors.Invalid, match=error):
            pod.report("NanLoss", **arguments)
    with pytest.raises(errors.Invalid, match="one word"):
        pod.report("loss is nan", device=0)
    for _ in range(10):
        pod.report("NanLoss", device=pod.devices[0])
    with pytest.raises(errors.Unavailable, match="limit of 10 reports"):
        pod.report("Another", device=1)
    assert [event.count for event in reports(device_pod)] == [10]
    device_pod.run(advance(device_pod, 600))
    pod.report("Another", device=1)
    assert len(reports(device_pod)) == 2


def device_job(script, **options):
    return subprocess.Popen([DEVICE_JOB, sys.executable, "-c", script], stdin=subprocess.DEVNULL, text=True, **options)


def test_device_job_blames_the_hardware_only_for_a_failure_beside_a_fault(device_pod):
    assert device_job("exit(3)").wait() == 3
    device_pod.inject_xid(79)
    assert device_job("").wait() == 0
    with device_job("import os; os.abort()", stderr=subprocess.PIPE) as job:
        assert "failed with 134, and its hardware is at fault" in job.stderr.read()
    assert job.returncode == 75


def test_device_job_passes_on_signals_and_needs_no_server(monkeypatch, tmp_path):
    monkeypatch.setenv("NVIDIA_DEVICE_API_TARGET", f"unix://{tmp_path}/none")
    script = "import signal; print(flush=True); signal.pause()"
    with device_job(script, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.terminate()
    assert job.returncode == 128 + signal.SIGTERM
    assert subprocess.run([DEVICE_JOB, "--", tmp_path / "no-such", "--help"], check=False).returncode == 127


def test_device_job_passes_its_commands_arguments_on_as_they_are():
    done = subprocess.run([DEVICE_JOB, "echo", "--", "-h"], capture_output=True, text=True, check=True)
    assert done.stdout == "-- -h\n"
