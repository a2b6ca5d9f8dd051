"""What `device-ctl --cluster` tells a person about a repair, and that following it returns the GPU."""

import re

import pytest

from tests.support.commands import call_ctl
from tests.support.helpers import ready


@pytest.fixture
def ctl(cluster):
    async def ctl(*arguments):
        done = await call_ctl("--kubeconfig", cluster.kubeconfig, *arguments)
        assert not done.stderr
        return done.stdout

    return ctl


@pytest.fixture
def describe(ctl, uuid):
    async def describe(gpu=uuid):
        return dict(re.findall(r"^(Action|Holders): *(.*)", await ctl("describe", "gpu", gpu), re.MULTILINE))

    return describe


async def stop_agent(cluster):
    await cluster.stop_agent("node-0")


async def stop_server(cluster):
    await cluster.nodes["node-0"].stop()
    await cluster.let_pass(30)


@pytest.mark.parametrize(
    ("step", "seconds", "stop", "silence", "mark"),
    [
        ("NeedsPerson", 1800, stop_agent, "its node's agent has stopped reporting", "node silent"),
        ("Draining", 6, stop_server, "its node's server does not answer", "server down"),
    ],
    ids=["agent", "server"],
)
async def test_a_node_that_has_stopped_reporting_comes_before_any_other_advice(
    cluster, node, uuid, ctl, describe, step, seconds, stop, silence, mark
):
    await cluster.admit("job", uuid)
    await cluster.add_disruption_budget("default/all", {}, min_available=1)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(12)
    await cluster.let_pass(seconds, step=seconds)
    before = (await describe())["Action"].removeprefix("COMPONENT_RESET: ")

    await stop(cluster)
    first = f"{silence}, so look at the node first"
    assert await describe() == {
        "Action": f"COMPONENT_RESET: {first}. Once it is back: {before}",
        "Holders": f"unknown: {silence}",
    }
    assert (await describe(node.gpus[1]))["Action"] == first
    assert f"{step} ({mark})" in await ctl("repair", "status")
    async with cluster.clientset() as fleet:
        (selected,) = (await fleet.device_v1alpha1.gpus.list(field_selector=f"status.summary.repair={step}")).items
    assert selected.spec.uuid == uuid


async def test_silence_may_be_the_reboot_that_repair_asked_for(cluster, node, uuid, describe):
    await node.inject_xid(uuid, 79)
    await cluster.let_pass(12)
    await cluster.stop_agent("node-0")
    assert "look at the node first, unless it is rebooting" in (await describe())["Action"]
    await node.reboot()
    await cluster.start_agent("node-0")
    await cluster.let_pass(30)
    assert (await describe())["Action"] == "-"


async def test_a_busy_gpu_with_a_warning_is_cordoned_for_its_repair_and_then_uncordoned(
    cluster, node, uuid, ctl, describe
):
    async def follow_the_first_command():
        await ctl(*re.search(r"device-ctl ([^.]+)", (await describe())["Action"])[1].split())

    await cluster.admit("job", uuid)
    await node.set_vitals(uuid, remap_pending=True)
    await cluster.let_pass(30)
    await follow_the_first_command()
    assert ready(await cluster.gpu()).status == "False"
    await cluster.end("job")
    await cluster.let_pass(30)
    assert cluster.evicted == []
    assert cluster.resets() == [uuid]
    await follow_the_first_command()
    assert ready(await cluster.gpu()).status == "True"
    assert (await describe())["Action"] == "-"
