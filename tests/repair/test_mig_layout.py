"""A split GPU returns with the layout that it had, or not at all."""

import subprocess

import pytest

from deviceapi.v1alpha1 import Gpu, MigDevice
from deviceapi_agent._commands.driver_root import DriverRoot
from deviceapi_agent._commands.mig import MigLayout, layout_command
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._repair.steps.mig_layout import BOOT_GRACE_SECONDS, MANAGER_STATE_LABEL
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import ready
from tests.support.processes import environment
from tests.support.repair_cluster import BURN_IN, MAKE_LAYOUT

pytestmark = pytest.mark.slow

SLICE = "nvidia.com/mig-3g.40gb"


@pytest.fixture
async def split(cluster, node, uuid):
    """An H100, which also leaves MIG mode when it is reset."""
    await node.set_mig_devices(uuid, ["3g.40gb", "3g.40gb"])
    await cluster.settle()


def kinds(cluster):
    return [run.kind for run in cluster.runs]


async def is_repaired(gpus, uuid):
    return "Repaired" in [each.reason for each in await gpus.events(uuid)]


async def is_out(cluster):
    return ready(await cluster.gpu()).status == "False"


async def reboot_for_a_fault(cluster, node, uuid):
    await node.inject_xid(uuid, 79)
    await cluster.settle()
    await node.reboot()
    await cluster.let_pass(6)


def show_manager(cluster, state):
    cluster.store.patch(
        Key("nodes", "", "node-0"), {"metadata": {"labels": {MANAGER_STATE_LABEL: state}}}, of_status=False
    )


@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_a_reset_gpu_gets_its_layout_again_and_is_never_offered_whole(cluster, node, kubelet, gpus, uuid, split):
    cluster.plan = lambda kind, _: (10 if kind == MAKE_LAYOUT else 0, 0)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(6)
    await cluster.restart_agent()
    assert (await cluster.step()).reason == "Recovering"
    assert kubelet.allocatable() == 1
    assert kubelet.allocatable(SLICE) == 0

    await cluster.let_pass(6)
    assert kinds(cluster) == ["reset", MAKE_LAYOUT, BURN_IN]
    assert kubelet.allocatable(SLICE) == 2
    assert await is_repaired(gpus, uuid)


async def test_a_layout_that_cannot_be_made_needs_a_person_who_may_accept_the_new_one(
    cluster, node, kubelet, gpus, uuid, split
):
    cluster.plan = lambda kind, _: (0, 3 if kind == MAKE_LAYOUT else 0)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(6)
    step = await cluster.step()
    assert step.reason == "NeedsPerson"
    assert "it had 2 x 3g.40gb, and now has MIG off" in step.message
    assert "nvidia-smi ended with 3" in step.message
    assert kubelet.allocatable() == 1

    await cluster.retry()
    await cluster.settle()
    assert kubelet.allocatable() == 2
    assert kinds(cluster) == ["reset", MAKE_LAYOUT]
    assert not await is_repaired(gpus, uuid)


async def test_a_command_that_succeeds_and_makes_nothing_ends_with_a_person(cluster, node, uuid, split, monkeypatch):
    monkeypatch.setattr(cluster.layouts["node-0"], "make_again", lambda _: None)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(310, step=310)
    assert (await cluster.step()).reason == "NeedsPerson"
    assert kinds(cluster) == ["reset", MAKE_LAYOUT]
    assert "holderIdentity" not in cluster.store.get(Key("leases", "gpus", "gpu-repair-0"))["spec"]

    await cluster.restart_agent(mode=Mode.OFF)
    assert not await is_out(cluster)


@pytest.mark.repair(max_attempts=1)
async def test_a_lost_layout_outlasts_a_failed_attempt_and_is_made_once_the_fault_is_cleared(
    cluster, node, kubelet, gpus, uuid, split
):
    cluster.incurable.add(uuid)
    await node.require_reset(uuid)
    await cluster.let_pass(6)
    assert (await cluster.step()).reason == "NeedsPerson"
    await cluster.retry()
    await cluster.let_pass(6)
    assert kinds(cluster) == ["reset", "reset"]

    await node.reset_gpu(uuid)
    await cluster.let_pass(6)
    assert kubelet.allocatable(SLICE) == 2
    assert kubelet.allocatable() == 1
    assert not await is_repaired(gpus, uuid)


async def test_after_a_reboot_the_mig_manager_makes_the_layout_undisturbed(cluster, node, gpus, uuid, split):
    await reboot_for_a_fault(cluster, node, uuid)
    show_manager(cluster, "pending")
    await cluster.let_pass(BOOT_GRACE_SECONDS + 10, step=BOOT_GRACE_SECONDS + 10)
    assert "MIG manager is at work" in (await cluster.step()).message
    assert await is_out(cluster)

    cluster.layouts["node-0"].make_again()
    await cluster.settle()
    assert kinds(cluster) == []
    assert await is_repaired(gpus, uuid)


@pytest.mark.repair(profile="a100-mig", gpus=1)
async def test_after_a_reboot_repair_makes_the_layout_if_nothing_else_does(cluster, node, gpus, uuid):
    await reboot_for_a_fault(cluster, node, uuid)
    assert kinds(cluster) == []
    await cluster.let_pass(BOOT_GRACE_SECONDS, step=BOOT_GRACE_SECONDS)
    assert kinds(cluster) == [MAKE_LAYOUT]
    assert await is_repaired(gpus, uuid)


@pytest.mark.parametrize("before", [["3g.40gb"], []], ids=["split", "whole"])
async def test_a_layout_that_something_else_has_made_is_neither_undone_nor_repaired(cluster, node, gpus, uuid, before):
    await node.set_mig_devices(uuid, before)
    await node.inject_xid(uuid, 79)
    await cluster.settle()
    await cluster.stop_agent("node-0")
    await node.reboot()
    await node.set_mig_devices(uuid, ["7g.80gb"])
    await cluster.start_agent("node-0")
    await cluster.let_pass(BOOT_GRACE_SECONDS, step=BOOT_GRACE_SECONDS)
    assert (await cluster.step()).reason == "NeedsPerson"
    assert kinds(cluster) == []
    assert await is_out(cluster)
    assert not await is_repaired(gpus, uuid)


async def test_no_split_gpu_is_reset_for_a_warning(cluster, node, kubelet, uuid, split):
    await node.set_vitals(uuid, remap_pending=True)
    await cluster.let_pass(6)
    assert "resets no GPU in MIG mode for a warning" in (await cluster.step()).message
    assert kinds(cluster) == []
    assert kubelet.allocatable(SLICE) == 2


def gpu_with(*devices):
    gpu = Gpu()
    gpu.status.hardware.mig_enabled = True
    gpu.status.hardware.mig_devices = list(devices)
    return gpu


def run_command(folder, gpu, *, fails_on="nothing", is_mig_enabled=True):
    (program := folder / "nvidia-smi").write_text(f"""#!/bin/sh
echo "$@" >>{folder}/calls
case "$*" in
  *{fails_on}*) echo "Insufficient Resources"; exit 6;;
  *-cgi*) echo "Successfully created GPU instance ID  2 on GPU  0 using profile MIG 3g.20gb (ID  9)";;
esac
""")
    program.chmod(0o755)
    command = layout_command(DriverRoot(), MigLayout.of(gpu), is_mig_enabled=is_mig_enabled)
    variables = {"PATH": f"{folder}:{environment()['PATH']}", "GPU_UUID": "GPU-a"}
    done = subprocess.run(["sh", "-c", command], env=variables, capture_output=True, text=True)
    return done, (folder / "calls").read_text().splitlines()


DIVIDED = gpu_with(
    MigDevice(profile="1g.5gb", gpu_instance_id=7, profile_id=19, placement_start=0, memory_bytes=5),
    MigDevice(profile="1c.3g.20gb", gpu_instance_id=1, profile_id=9, placement_start=4, memory_bytes=20),
    MigDevice(profile="2c.3g.20gb", gpu_instance_id=1, profile_id=9, placement_start=4, memory_bytes=20),
)


def test_the_command_turns_mig_on_and_makes_each_instance_in_its_place_on_this_gpu_alone(folder):
    done, calls = run_command(folder, DIVIDED, is_mig_enabled=False)
    wanted = ["-mig 1", "mig -cgi 9:4", "mig -gi 2 -cci 1c.3g.20gb,2c.3g.20gb", "mig -cgi 19:0 -C"]
    assert calls == [f"{call} -i GPU-a" for call in wanted]
    assert done.returncode == 0


def test_with_no_placements_the_command_makes_the_largest_instance_first(folder):
    small = MigDevice(profile="1g.5gb+me", gpu_instance_id=7, memory_bytes=5)
    large = MigDevice(profile="3g.20gb", gpu_instance_id=1, memory_bytes=20)
    _, calls = run_command(folder, gpu_with(small, large))
    assert calls == ["mig -cgi 3g.20gb -C -i GPU-a", "mig -cgi 1g.5gb+me -C -i GPU-a"]


def test_the_command_stops_at_the_first_error_and_shows_it(folder):
    done, calls = run_command(folder, DIVIDED, fails_on="9:4")
    assert len(calls) == 1
    assert done.returncode != 0
    assert done.stdout == "Insufficient Resources\n"
