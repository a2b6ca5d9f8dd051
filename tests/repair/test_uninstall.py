"""What becomes of a request for a reboot when its agent stops."""

import pytest

from deviceapi.internal.fleet import repairs


@pytest.fixture(autouse=True)
async def requested(cluster, node):
    await node.inject_xid(0, 79)
    await cluster.settle()
    assert cluster.sentinel().exists()


async def test_it_goes_with_the_agent_and_returns_with_the_next_while_the_server_is_down(cluster, node):
    await node.stop()
    await cluster.stop_agent("node-0")
    assert not cluster.sentinel().exists()
    await cluster.start_agent("node-0")
    await cluster.settle()
    assert cluster.sentinel().exists()


async def test_it_does_not_return_while_repair_is_paused(cluster, node):
    await node.stop()
    await cluster.stop_agent("node-0")
    cluster.annotate_brake(repairs.PAUSED, "maintenance")
    await cluster.start_agent("node-0")
    await cluster.settle()
    assert not cluster.sentinel().exists()


async def test_nothing_is_left_of_it_if_the_fault_has_ended_meanwhile(cluster, gpus, uuid):
    await cluster.stop_agent("node-0")
    await gpus.clear_fault(uuid)
    await cluster.start_agent("node-0")
    await cluster.settle()
    assert not list(cluster.folder.glob("*reboot-required*"))


async def test_another_programs_request_stays(cluster):
    cluster.sentinel().write_text("*** System restart required ***\n")
    await cluster.stop_agent("node-0")
    assert cluster.sentinel().exists()
