"""What `describe` advises, and that following it returns the GPU."""

import re

import pytest

from deviceapi.v1alpha1 import Condition
from deviceapi_client._ctl.output.advice import action_with_advice
from deviceapi_fake import FakeCluster
from tests.support.commands import call_ctl
from tests.support.helpers import plain_gpu, ready

pytestmark = pytest.mark.device_server(gpus=1)


@pytest.fixture
def ctl(device_server):
    async def ctl(*arguments):
        done = await call_ctl(*arguments, NVIDIA_DEVICE_API_TARGET=device_server.target)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return ctl


@pytest.fixture
def advice(ctl):
    async def advice(name="0", kind="gpu"):
        lines = (await ctl("describe", kind, name)).splitlines()
        return next(line for line in lines if line.startswith("Action:")).split(maxsplit=1)[1]

    return advice


@pytest.fixture
def uuid(device_server):
    return device_server.gpus[0]


async def recommend(gpus, name, action):
    gpu = await gpus.get(name)
    gpu.status.recommended_action = action
    await gpus.update_status(gpu)


async def test_only_what_keeps_it_out_is_there_to_overrule(ctl, advice, gpus, uuid):
    await gpus.set_condition(uuid, Condition(type="Overheating", status="False", recommended_action="RESTART_BM"))
    await gpus.set_condition(uuid, Condition(type="MemoryReady", status="False"))
    overrule = f"To overrule MemoryReady: device-ctl clear {uuid} --condition MemoryReady"
    assert await advice() == overrule
    await gpus.set_condition(uuid, Condition(type="MemoryReady", status="False", recommended_action="REPLACE_VM"))
    assert await advice() == f"REPLACE_VM: {overrule}"
    await ctl("clear", "0", "--condition", "MemoryReady")
    assert ready(await gpus.get(uuid)).status == "True"


@pytest.mark.device_server("--readiness-gates=BurnInReady", gpus=1)
async def test_a_gate_and_a_cordon_are_not(ctl, advice, gpus, uuid):
    await gpus.set_condition(uuid, Condition(type="BurnInReady", status="False"))
    await ctl("cordon", "0")
    assert await advice() == "-"


@pytest.mark.usefixtures("device_kubelet")
async def test_a_warning_needs_a_cordon_around_its_reset_whatever_none_a_client_wrote(
    ctl, advice, device_server, gpus, uuid
):
    await device_server.set_vitals(0, remap_pending=True)
    await recommend(gpus, uuid, "NONE")
    first, second, last = (await advice()).split(". ")
    assert first == f"COMPONENT_RESET: it may still take new pods, so first: device-ctl cordon {uuid} --as reset"
    assert second.endswith(f"device-ctl release {uuid} -- nvidia-smi --gpu-reset -i {uuid}")
    assert last == f"Last: device-ctl uncordon {uuid} --as reset"

    await ctl("cordon", uuid, "--as", "reset")
    assert await advice() == f"COMPONENT_RESET: {second.removeprefix('Next, ')}. {last}"
    async with gpus.released(uuid) as release:
        await device_server.reset_gpu(0)
        release.report_reset()
    assert (await advice()).endswith(f"so lift its cordon: device-ctl uncordon {uuid} --as reset")
    await ctl("uncordon", uuid, "--as", "reset")
    assert ready(await gpus.get(uuid)).status == "True"
    assert "cordon" not in await advice()


async def test_a_cordon_for_another_reason_serves_the_reset_and_is_left_alone(ctl, advice, device_server):
    await device_server.set_vitals(0, remap_pending=True)
    await ctl("cordon", "0")
    told = await advice()
    assert told.startswith("COMPONENT_RESET: end its pods")
    assert "cordon" not in told


async def test_a_clients_warning_counts_and_one_that_no_reset_cures_comes_first(advice, device_server, gpus, uuid):
    await device_server.set_vitals(0, remap_pending=True)
    await gpus.set_condition(uuid, Condition(type="example.com/Worn", status="True", recommended_action="RESTART_BM"))
    await recommend(gpus, uuid, "COMPONENT_RESET")
    overrule = f"To overrule example.com/Worn: device-ctl clear {uuid} --condition example.com/Worn"
    assert await advice() == f"RESTART_BM: drain the node and reboot it. {overrule}"


async def test_a_warning_hides_no_graver_action_of_a_client(advice, gpus, uuid):
    await recommend(gpus, uuid, "REPLACE_VM")
    await gpus.set_condition(uuid, Condition(type="example.com/Worn", status="True", recommended_action="RESTART_BM"))
    told = await advice()
    assert told.startswith("REPLACE_VM: ")
    assert told.endswith(f"device-ctl clear {uuid} --action")


@pytest.mark.device_server(gpus=2)
@pytest.mark.usefixtures("device_kubelet")
async def test_during_a_release_its_gpu_waits_and_another_still_needs_its_cordon(advice, device_server, gpus, uuid):
    for index in (0, 1):
        await device_server.set_vitals(index, remap_pending=True)
    async with gpus.released(uuid):
        assert await advice("0") == "COMPONENT_RESET: wait for its release to end"
        assert "so first: device-ctl cordon" in await advice("1")


@pytest.mark.usefixtures("device_kubelet")
async def test_a_faulty_gpu_is_not_to_be_reset_again_during_its_release(advice, device_server, gpus, uuid):
    await device_server.inject_xid(0, 48)
    async with gpus.released(uuid):
        assert await advice() == "COMPONENT_RESET: wait for its release to end"


@pytest.mark.device_server(gpus=2)
@pytest.mark.usefixtures("device_kubelet")
async def test_after_its_own_release_a_gpu_waits_for_the_others(advice, device_server, gpus, uuid):
    await device_server.inject_xid(0, 48)
    async with gpus.released(device_server.gpus[1]):
        async with gpus.released(uuid) as release:
            await device_server.reset_gpu(0)
            release.report_reset()
        wait, otherwise = (await advice()).split(". ")
        assert wait.startswith("COMPONENT_RESET: its release has ended, so wait for its probe")
        assert otherwise == "If there is none, check the driver: device-ctl doctor"
    assert await advice() == "-"


async def test_on_a_silent_node_only_the_gpu_with_a_warning_needs_a_cordon():
    async with FakeCluster(nodes=1, gpus=2) as cluster, cluster.clientset() as clientset:
        await cluster.nodes["node-0"].set_vitals(0, remap_pending=True)
        await cluster.nodes["node-0"].inject_xid(1, 48)
        await cluster.settle()
        await cluster.stop_agent("node-0")
        gpus = (await clientset.device_v1alpha1.gpus.list()).items
    assert {ready(gpu).status for gpu in gpus} == {"Unknown"}
    assert {gpu.status.hardware.index: "cordon" in action_with_advice(gpu) for gpu in gpus} == {0: True, 1: False}


async def test_a_clients_action_is_named_as_such(ctl, advice, gpus, uuid):
    await recommend(gpus, uuid, "REPLACE_VM")
    lift = f"If that no longer holds: device-ctl clear {uuid} --action"
    assert await advice() == f"REPLACE_VM: A client recommends it. {lift}"
    await ctl("clear", "0", "--action")
    assert await advice() == "-"


@pytest.mark.device_server(gpus=2)
async def test_it_says_when_clear_would_remove_the_gpu(advice, device_server):
    kept, gone = device_server.gpus
    await device_server.unplug_gpu(gone)
    await device_server.inject_xid(kept, 9999)
    assert (await advice(kept)).endswith(f"Once it is mended: device-ctl clear {kept}")
    assert (await advice(gone)).endswith(f"If it is gone for good, this removes it: device-ctl clear {gone}")


async def test_clear_warns_that_it_reboots_nothing(device_server):
    await device_server.inject_xid(0, 79)
    done = await call_ctl("--target", device_server.target, "clear", "0")
    assert done.returncode == 0
    assert ("needed RESTART_BM, which clear does not do" in done.stderr) is True


async def test_a_plain_object_gets_none(ctl, advice, gpus):
    await gpus.create(plain_gpu("mine"))
    await recommend(gpus, "mine", "COMPONENT_RESET")
    assert await advice("mine") == "COMPONENT_RESET"
    await ctl("clear", "mine", "--action")
    assert await advice("mine") == "-"


async def test_the_table_shows_the_action_that_a_warning_calls_for(ctl, device_server):
    await device_server.set_vitals(0, remap_pending=True)
    assert "COMPONENT_RESET" in (await ctl("get", "gpus", "--no-headers")).split()


async def test_a_warning_is_not_given_as_a_cause_of_being_out_of_service(ctl, device_server):
    await device_server.set_vitals(0, remap_pending=True)
    await ctl("cordon", "0", "--as", "other", "--reason", "a new fan")
    assert (await ctl("uncordon", "0")).endswith("a new fan\n")


@pytest.mark.device_server(gpus=2, profile="h100")
async def test_a_bad_port_is_traced_from_its_gpu_to_the_command_that_accepts_it(ctl, advice, device_server):
    assert await advice("mlx5_0", kind="nic") == "-"
    await device_server.set_nic("mlx5_0", state="Down")
    assert await advice() == "A warning is about a network port: device-ctl get nics --degraded"
    assert (await advice("mlx5_0", kind="nic")).endswith("on purpose: device-ctl accept-nic mlx5_0")
    described = " ".join((await ctl("describe", "nic", "mlx5_0")).split())
    assert "State: Down (Polling) Rate: 0 Gb/s, and at best 400" in described
    assert "NicDown no mlx5_0" in described

    await ctl("accept-nic", "mlx5_0")
    assert await advice("mlx5_0", kind="nic") == "-"
    assert await advice() == "-"


@pytest.mark.device_server(gpus=2, profile="h100")
async def test_a_bad_port_is_named_though_another_warning_comes_first(advice, device_server):
    await device_server.set_vitals(0, remap_pending=True)
    assert "network port" not in await advice()
    await device_server.set_nic("mlx5_0", state="Down")
    assert "A warning is about a network port: device-ctl get nics --degraded" in await advice()


async def test_from_the_cluster_it_says_how_to_run_a_command_on_the_node():
    async with FakeCluster(nodes=1, gpus=2) as cluster:
        await cluster.nodes["node-0"].inject_xid(1, 48)
        await cluster.settle()
        healthy, faulty = [
            (
                await call_ctl("--cluster", "describe", "gpu", index, "--node=node-0", KUBECONFIG=cluster.kubeconfig)
            ).stdout
            for index in "01"
        ]
    assert "Action:" in healthy
    assert "On the node:" not in healthy
    assert re.search(r"^On the node: +kubectl exec .* spec.nodeName=node-0$", faulty, re.MULTILINE)


async def test_from_the_cluster_it_says_how_to_accept_a_port_on_the_node():
    async with FakeCluster(nodes=1, gpus=1, profile="h100") as cluster:
        await cluster.nodes["node-0"].set_nic("mlx5_0", state="Down")
        await cluster.settle()
        done = await call_ctl("--cluster", "describe", "nic", "mlx5_0", "--node=node-0", KUBECONFIG=cluster.kubeconfig)
    assert "on the node: device-ctl accept-nic mlx5_0\n" in done.stdout
    assert re.search(r"^On the node: +kubectl exec .* spec.nodeName=node-0$", done.stdout, re.MULTILINE)
