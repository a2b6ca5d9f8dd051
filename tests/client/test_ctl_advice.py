"""What `describe` advises, and that following it returns the GPU."""

import pytest

from deviceapi.v1alpha1 import Condition
from tests.support.helpers import plain_gpu, ready
from tests.support.processes import run_async

pytestmark = pytest.mark.device_server(gpus=1)


@pytest.fixture
def ctl(device_server):
    async def ctl(*arguments):
        done = await run_async("device-ctl", *arguments, NVIDIA_DEVICE_API_TARGET=device_server.target)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return ctl


@pytest.fixture
def advice(ctl):
    async def advice(name="0"):
        lines = (await ctl("describe", "gpu", name)).splitlines()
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
    overrule = "To overrule MemoryReady: device-ctl clear 0 --condition MemoryReady"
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


async def test_a_warning_needs_a_cordon_around_its_reset_whatever_none_a_client_wrote(
    ctl, advice, device_server, gpus, uuid
):
    await device_server.set_vitals(0, remap_pending=True)
    await recommend(gpus, uuid, "NONE")
    first, second, last = (await advice()).split(". ")
    assert first == "COMPONENT_RESET: it still takes new pods, so first: device-ctl cordon 0"
    assert second.endswith(f"device-ctl release 0 -- nvidia-smi --gpu-reset -i {uuid}")
    assert last == "Last: device-ctl uncordon 0"
    await ctl("cordon", "0")
    assert (await advice()).startswith("COMPONENT_RESET: end its pods")


async def test_a_clients_warning_counts_and_one_that_no_reset_cures_comes_first(advice, device_server, gpus, uuid):
    await device_server.set_vitals(0, remap_pending=True)
    await gpus.set_condition(uuid, Condition(type="example.com/Worn", status="True", recommended_action="RESTART_BM"))
    assert await advice() == "RESTART_BM: drain the node and reboot it"


async def test_a_clients_action_is_named_as_such(ctl, advice, gpus, uuid):
    await recommend(gpus, uuid, "REPLACE_VM")
    assert await advice() == "REPLACE_VM: A client recommends it. If that no longer holds: device-ctl clear 0 --action"
    await ctl("clear", "0", "--action")
    assert await advice() == "-"


@pytest.mark.device_server(gpus=2)
async def test_it_says_when_clear_would_remove_the_gpu(advice, device_server):
    kept, gone = device_server.gpus
    await device_server.unplug_gpu(gone)
    await device_server.inject_xid(kept, 9999)
    assert (await advice(kept)).endswith("Once it is mended: device-ctl clear 0")
    assert (await advice(gone)).endswith("If it is gone for good, this removes it: device-ctl clear 1")


async def test_a_plain_object_gets_none(ctl, advice, gpus):
    await gpus.create(plain_gpu("mine"))
    await recommend(gpus, "mine", "COMPONENT_RESET")
    assert await advice("mine") == "COMPONENT_RESET"
    await ctl("clear", "mine", "--action")
    assert await advice("mine") == "-"
