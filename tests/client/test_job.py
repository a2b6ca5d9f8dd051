import asyncio
import os
import pickle
import queue
import shutil
import socket
import textwrap
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi_client.job import NoDevices, Unhealthy, _watcher, this_pod
from deviceapi_fake import FakePod, FakeServer
from tests.support.helpers import condition, inside
from tests.support.processes import run

MIG = {"profile": "a100-mig"}
SLICE = "nvidia.com/mig-1g.5gb"


WHOLE_NODE = "--share-api-with-pods=false"


@pytest.fixture
def on_the_nodes_socket(device_pod, monkeypatch):
    """The job has a socket of the whole node, as through a hostPath."""
    monkeypatch.setenv("NVIDIA_DEVICE_API_TARGET", device_pod.server.target)


def pod_on(*flags, requests=1, **options):
    return FakePod(requests, server=FakeServer(*flags, **options))


class Heard(queue.SimpleQueue):
    def next(self):
        return self.get(timeout=30)

    def up_to_a_marker(self, fake):
        """All that it hears before a monitor fails, so that silence need not be timed."""
        fake.set_condition(condition("MarkerReady", False, reason="Marker"))
        return list(iter(lambda: self.next().reason, "Marker"))


@pytest.mark.parametrize("ids", ["uuid", "index"])
@pytest.mark.parametrize("strategy", ["envvar", "volume-mounts", "cdi-cri", "cdi-annotations"])
@pytest.mark.parametrize("requests", [{"nvidia.com/gpu": 2}, {SLICE: 2}], ids=["whole", "mig"])
def test_it_finds_its_own_devices_under_every_strategy(strategy, ids, requests):
    flags = f"--device-list-strategy={strategy}", f"--device-id-strategy={ids}", "--mig-strategy=mixed"
    with pod_on(*flags, requests=requests, **MIG if SLICE in requests else {"gpus": 4}) as fake:
        gpus = fake.run(fake.clientset.device_v1alpha1.gpus.list()).items
        held = {each.device_id for gpu in gpus for each in gpu.status.allocations}
        pod = this_pod()
        assert len(held) == 2
        assert {device.uuid for device in pod.devices} == held
        assert {device.mig_profile for device in pod.devices} == {"1g.5gb" if SLICE in requests else ""}
        assert pod.gds is False
        assert pod.gdrcopy is False
        assert pod.problems() == []


@pytest.mark.parametrize("strategy", ["envvar", "cdi-cri"])
def test_it_tells_whether_it_has_gds_and_gdrcopy(strategy):
    flags = f"--device-list-strategy={strategy}", "--gdrcopy-enabled", "--auxiliary-resources=gds"
    for requests, has_gds in (({}, False), ({"nvidia.com/gds": 1}, True)):
        with pod_on(*flags, requests={"nvidia.com/gpu": 1} | requests, gpus=1):
            assert this_pod().gds == has_gds
            assert this_pod().gdrcopy is True


@pytest.mark.device_server(WHOLE_NODE, "--device-list-strategy=cdi-cri")
def test_a_container_with_no_gpu_or_a_strange_one_is_told_so(on_the_nodes_socket, monkeypatch):
    shutil.rmtree(Path(os.environ["DEVICE_API_CONTAINER_ROOT"], "dev"))
    for value, message in (("void", "request nvidia.com/gpu"), ("GPU-strange", "'GPU-strange', which the server")):
        monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", value)
        with pytest.raises(NoDevices, match=message):
            this_pod()


@pytest.mark.device_server(WHOLE_NODE)
def test_a_privileged_container_goes_by_the_holders(device_pod, on_the_nodes_socket, monkeypatch):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    monkeypatch.setattr(socket, "gethostname", lambda: "job")
    (folder := Path(os.environ["DEVICE_API_CONTAINER_ROOT"], "dev")).mkdir(exist_ok=True)
    for minor in range(8):
        (folder / f"nvidia{minor}").touch()
    assert [device.uuid for device in this_pod().devices] == device_pod.gpus


@pytest.mark.device_server(WHOLE_NODE, "--device-id-strategy=index", gpus=2)
@pytest.mark.parametrize(("is_ours", "uid"), [(True, "a" * 32), (False, "b" * 32)])
def test_a_holder_is_this_pod_only_by_its_uid(device_pod, on_the_nodes_socket, monkeypatch, is_ours, uid):
    (kubelet,) = inside(device_pod.server).kubelets
    (other,) = set(device_pod.server.gpus) - set(device_pod.gpus)
    device_pod.run(kubelet.admit("web-0", namespace="ml", uid="a" * 32))
    monkeypatch.setattr(socket, "gethostname", lambda: "web-0")
    (folder := Path(os.environ["DEVICE_API_CONTAINER_ROOT"], "proc/self")).mkdir(parents=True)
    (folder / "mountinfo").write_text(f"9 8 8:1 /var/lib/kubelet/pods/{uid}/etc-hosts /etc/hosts rw - ext4 /dev/sda rw")
    assert [device.uuid for device in this_pod().devices] == ([other] if is_ours else device_pod.gpus)


@pytest.mark.device_server(WHOLE_NODE, "--device-id-strategy=index", gpus=2)
def test_an_index_that_has_shifted_gives_way_to_the_holders(device_pod, on_the_nodes_socket, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "job")
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", str(1 - int(os.environ["NVIDIA_VISIBLE_DEVICES"])))
    assert [device.uuid for device in this_pod().devices] == device_pod.gpus


def test_gpus_that_a_server_with_no_memory_finds_one_by_one_are_not_gone():
    with pod_on("--datastore-endpoint=memory", requests=4, gpus=4) as fake:
        heard, server = Heard(), fake.server
        with this_pod().on_unhealthy(heard.put, unknown=True):
            fake.run(server.hang_driver())
            fake.run(server.restart())
            while heard.next().reason != "NotFoundYet":
                pass
            fake.run(server.resume_driver())
            assert "DeviceGone" not in heard.up_to_a_marker(fake)


def test_a_slice_is_judged_by_its_own_faults_and_its_gpus_and_not_its_neighbours():
    with pod_on("--mig-strategy=mixed", requests={SLICE: 1}, **MIG) as fake:
        pod, heard = this_pod(), Heard()
        own = int(pod.devices[0].index.partition(":")[2])
        with pod.on_unhealthy(heard.put):
            fake.inject_xid(48, mig=own ^ 1)
            pod.require_healthy()
            fake.inject_xid(48, mig=own)
            assert (problem := heard.next()).devices == pod.devices
            assert problem.kind == "fault"
            assert problem.xid == 48
            fake.inject_xid(79)
            assert heard.next().xid == 79
            assert heard.up_to_a_marker(fake) == []
        with pytest.raises(Unhealthy) as raised:
            pod.require_healthy()
        assert pickle.loads(pickle.dumps(raised.value)).problems == raised.value.problems


def test_each_problem_is_told_once_across_repeats_restarts_and_a_failing_callback(device_pod):
    heard, gpus = Heard(), device_pod.clientset.device_v1alpha1.gpus

    def callback(problem):
        heard.put(problem)
        raise OSError("a bug of the user's")

    device_pod.inject_xid(48)
    with this_pod().on_unhealthy(callback):
        assert heard.next().xid == 48, "one that stood already"
        device_pod.inject_xid(48)
        device_pod.run(device_pod.server.restart())
        device_pod.inject_xid(79)
        assert heard.next().xid == 79
        device_pod.run(device_pod.server.settle())
        for status in (False, False, True, False):
            device_pod.set_condition(condition("ThermalReady", status, reason="Hot"))
        device_pod.run(gpus.patch(device_pod.gpus[0], {"metadata": {"labels": {"a": "b"}}}))
        assert heard.up_to_a_marker(device_pod) == ["Hot", "Hot"]


@pytest.mark.parametrize("asked", ["", "unknown", "cordons"])
def test_a_good_job_is_stopped_only_for_what_it_asks(asked):
    options, heard = {asked: True} if asked else {}, Heard()
    with FakePod(server=FakeServer(gpus=2)) as fake:
        pod, gpus = this_pod(), fake.clientset.device_v1alpha1.gpus
        (neighbour,) = set(fake.server.gpus) - set(fake.gpus)

        async def disturb():
            await fake.server.inject_xid(neighbour, 48)
            async with gpus.released(neighbour):
                pass
            await fake.server.settle()
            await gpus.set_condition(fake.gpus[0], condition("OperatorReady", False, reason="Cordoned"))

        with pod.on_unhealthy(heard.put, **options):
            assert heard.up_to_a_marker(fake) == []
            fake.set_condition(condition("MarkerReady", True))
            fake.run(disturb())
            reasons = heard.up_to_a_marker(fake)
        assert len(reasons) == (asked in ("unknown", "cordons")), reasons
        assert ("Cordoned" in reasons) == (asked == "cordons")


def test_a_pending_gate_counts_on_request_and_a_failed_one_always():
    with pod_on("--mig-strategy=mixed", "--readiness-gates=BurnInReady", requests={}, **MIG) as fake:
        gpus = fake.clientset.device_v1alpha1.gpus
        gpu = fake.run(gpus.get(fake.server.gpus[0]))
        os.environ["NVIDIA_VISIBLE_DEVICES"] = gpu.status.hardware.mig_devices[0].uuid  # The fake restores it.
        (pod := this_pod(fake.server.target)).require_healthy(unknown=True, cordons=True)
        with pytest.raises(Unhealthy, match="BurnInReady"):
            pod.require_healthy(gates=True)
        fake.run(gpus.set_condition(gpu.key, condition("BurnInReady", False)))
        with pytest.raises(Unhealthy, match="BurnInReady"):
            pod.require_healthy()


def test_a_server_that_stays_away_is_unknown_and_never_healthy(device_pod, monkeypatch):
    monkeypatch.setattr(_watcher, "AWAY_SECONDS", 0.2)
    pod, heard = this_pod(), Heard()
    device_pod.run(device_pod.server.stop())
    for ask in (this_pod, pod.problems, pod.require_healthy):
        with pytest.raises(errors.Unavailable, match="there is no socket at"):
            ask()
    with pod.on_unhealthy(heard.put, unknown=True):
        assert heard.next().reason == "ServerAway"


async def test_it_works_inside_a_running_loop_and_refuses_a_callback_that_could_not(device_pod):
    pod = this_pod()
    pod.require_healthy()
    for callback in (asyncio.sleep, lambda: None, None):
        with pytest.raises(TypeError, match="on_unhealthy"):
            pod.on_unhealthy(callback)


FORKING = """
    import os, queue, sys
    before = dict(os.environ)
    from deviceapi_client.job import this_pod

    pod, heard = this_pod(), queue.SimpleQueue()
    pod.on_unhealthy(heard.put)
    assert "grpc" not in sys.modules and os.environ == before
    if sys.argv[1] == "with grpc":
        import grpc
        with grpc.insecure_channel(os.environ["DEVICE_API_SHARED_TARGET"]) as channel:
            channel.unary_unary("/grpc.health.v1.Health/Check")(b"")
    deaths = 0
    for number in range(1000):
        if (pid := os.fork()) == 0:
            os._exit(len(pod.problems()) - 1 if number % 100 == 0 else 0)
        deaths += os.waitpid(pid, 0)[1] != 0
    print(deaths, heard.get(timeout=30).xid)
"""


@pytest.mark.parametrize("job", ["plain", "with grpc"])
def test_none_of_1000_forked_workers_dies(device_pod, job):
    device_pod.inject_xid(48)
    variables = {name: value for name, value in os.environ.items() if "DEVICE" in name}
    done = run("python", "-c", textwrap.dedent(FORKING), job, **variables)
    assert (done.stdout, done.returncode) == ("0 48\n", 0), done.stderr


def test_a_job_hears_of_a_fault_that_the_disk_cannot_store():
    with pod_on(gpus=1) as fake, fake.server.full_disk():
        fake.run(fake.server.inject_xid(0, 79))
        assert [problem.xid for problem in this_pod().problems()] == [79]
