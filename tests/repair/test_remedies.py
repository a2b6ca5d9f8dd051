"""What repair does for each recommended action."""

import json

import pytest

from deviceapi.internal.fleet import repairs
from deviceapi.internal.vocabulary import BURN_IN_READY
from deviceapi_agent._repair.policy import Mode
from deviceapi_client._ctl.output.advice import action_with_advice
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import condition, inside, plain_gpu, ready, statuses, unhealthy
from tests.support.repair_cluster import BURN_IN, RepairCluster

pytestmark = pytest.mark.slow

OPT_OUT = {"device.nvidia.com/evict": "false"}
SLICE = "nvidia.com/mig-3g.20gb"
RESET = {"recommended_action": "COMPONENT_RESET"}


@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_a_faulty_gpu_is_drained_reset_burnt_in_and_returned(cluster, node, kubelet, gpus, uuid):
    cluster.plan = lambda *_: (10, 0)
    await cluster.admit("victim", uuid)
    await cluster.admit("bystander", node.gpus[1])
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(24)
    assert (await cluster.step()).reason == "BurningIn"
    assert unhealthy(kubelet) == [uuid]
    await cluster.let_pass(12)

    assert cluster.evicted == ["victim"]
    assert [run.kind for run in cluster.runs] == ["reset", BURN_IN]
    assert statuses(await cluster.gpu()) == {"Ready": "True", "NVMLReady": "True"}
    story = ["XidError", "RepairStarted", "Draining", "Evicted", "Resetting", "Reset", "BurningIn", "Repaired"]
    assert [each.reason for each in await gpus.events(uuid) if each.reason in story] == story
    assert {each["reason"] for each in cluster.events("Gpu")} >= set(story)
    told = {each["reason"]: each["message"] for each in cluster.events("Pod")}
    assert told["EvictedForGpuRepair"] == f"GPU 0 ({uuid}) of this pod needs a reset: Xid 48: double-bit ECC error"
    assert {each["involvedObject"]["name"] for each in cluster.events("Pod")} == {"victim"}


async def test_a_pod_that_only_an_init_container_gives_away_is_evicted(cluster, node, uuid):
    await cluster.admit("loader", uuid, init=True)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(12)
    assert cluster.evicted == ["loader"]
    assert cluster.resets() == [uuid]


async def test_a_pod_that_has_just_taken_a_holders_name_is_spared(cluster, node, kubelet, uuid):
    await cluster.admit("web-0", uuid)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(4, step=4)
    cluster.store.delete(key := Key("pods", "default", "web-0"))
    cluster.store.create(key, {"metadata": {"name": "web-0"}, "spec": {"nodeName": "node-0"}})
    await cluster.let_pass(2, step=2)  # The server has not heard yet.
    await kubelet.end("web-0")
    cluster.admitted["web-0"] = "node-0", set()
    await cluster.let_pass(12)
    assert cluster.evicted == []
    assert cluster.resets() == [uuid]


@pytest.mark.repair(profile="a100-mig", gpus=1)
async def test_a_fault_in_one_slice_evicts_its_pod_and_waits_for_the_others(cluster, node, kubelet, uuid):
    await node.set_mig_devices(uuid, ["3g.20gb", "3g.20gb"])
    await cluster.let_pass(6)
    first, second = (mig.uuid for mig in (await cluster.gpu()).status.hardware.mig_devices)
    await cluster.admit("victim", first, resource=SLICE)
    await cluster.admit("neighbour", second, resource=SLICE)
    await node.inject_xid(uuid, 95, mig=0)
    await cluster.let_pass(18)
    assert cluster.evicted == ["victim"]
    assert kubelet.allocatable(SLICE) == 0
    assert (await cluster.step()).reason == "WaitingForIdle"
    assert "holderIdentity" not in cluster.store.get(Key("leases", "gpus", "gpu-repair-0"))["spec"]
    await cluster.let_pass(3600, step=1800)
    assert "it is held by default/neighbour, whose work is sound" in (await cluster.step()).message
    assert (await cluster.step()).reason == "NeedsPerson"

    await cluster.end("neighbour")
    await cluster.let_pass(6)
    assert cluster.evicted == ["victim"]
    assert cluster.resets() == [uuid]
    assert kubelet.allocatable(SLICE) == 2
    assert {each["involvedObject"]["name"] for each in cluster.events("Pod")} == {"victim"}


async def test_a_gpu_whose_driver_asks_for_a_drain_takes_no_new_pod_and_its_job_may_finish(
    cluster, node, kubelet, uuid
):
    await cluster.admit("job", uuid)
    inside(node).node.require_recovery(uuid, 4)
    await node.inject_xid(uuid, 154)
    await cluster.let_pass(60)
    assert cluster.evicted == []
    assert unhealthy(kubelet) == [uuid]
    assert (await cluster.step()).reason == "WaitingForIdle"
    await cluster.let_pass(3600, step=3600)
    assert cluster.evicted == []
    assert (await cluster.step()).reason == "NeedsPerson"
    assert "repair goes on once the GPU is free" in action_with_advice(await cluster.gpu())
    await cluster.end("job")
    await cluster.let_pass(12)
    assert cluster.resets() == [uuid]
    assert unhealthy(kubelet) == []


@pytest.mark.repair("--dra")
async def test_under_dra_a_claims_pod_is_evicted_and_the_gpu_returns_to_the_slice(cluster, node, kubelet, uuid):
    await cluster.admit("victim", uuid)
    await cluster.admit("bystander", node.gpus[1])
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(24)
    assert cluster.evicted == ["victim"]
    assert cluster.resets() == [uuid]
    assert kubelet.allocatable() == 2


@pytest.mark.repair("--dra")
async def test_a_pod_that_joins_a_shared_claim_during_the_drain_ends_the_evictions(cluster, node, kubelet, uuid):
    await cluster.admit("first", uuid)
    cluster.hung_pods.add("first")
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(18)
    # The kubelet asks no driver about a claim that is prepared already.
    claims = kubelet._claims  # noqa: SLF001
    claims["default", "second", "main"] = claims.pop(("default", "first", "main"))
    cluster.store.create(
        Key("pods", "default", "second"), {"metadata": {"name": "second"}, "spec": {"nodeName": "node-0"}}
    )
    cluster.store.delete(Key("pods", "default", "first"))
    cluster.admitted["second"] = cluster.admitted.pop("first")
    await cluster.let_pass(60)
    assert cluster.evicted == ["first"]
    assert (await cluster.step()).reason == "WaitingForIdle"
    assert "default/second has joined the claim default/first-main" in (await cluster.step()).message


async def test_a_warning_waits_until_the_gpu_is_idle_and_evicts_nobody(cluster, node, kubelet, uuid):
    await cluster.admit("job", uuid)
    await node.set_vitals(uuid, remap_pending=True)
    await cluster.let_pass(7200, step=1800)
    assert cluster.evicted == []
    assert unhealthy(kubelet) == []
    assert (await cluster.step()).reason == "WaitingForIdle"
    await cluster.end("job")
    await cluster.let_pass(6)
    assert cluster.resets() == [uuid]
    assert statuses(await cluster.gpu()) == {"Ready": "True", "NVMLReady": "True"}


@pytest.mark.parametrize("xid", [79, 151])
@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_a_reboot_is_asked_for_once_the_gpus_pods_are_evicted(cluster, node, kubelet, uuid, xid):
    await cluster.admit("victim", uuid)
    await cluster.admit("bystander", node.gpus[1])
    cluster.hung_pods.add("victim")
    await node.inject_xid(uuid, xid)
    await cluster.let_pass(18)
    assert cluster.evicted == ["victim"]
    assert cluster.sentinel().exists() is False
    await cluster.let_pass(30, step=30)
    assert (await cluster.step()).reason == "RebootRequested"
    assert cluster.sentinel().exists() is True

    await cluster.end("victim")
    await node.reboot()
    await cluster.let_pass(12)
    assert [run.kind for run in cluster.runs] == [BURN_IN]
    assert cluster.evicted == ["victim"]
    assert unhealthy(kubelet) == []
    assert cluster.sentinel().exists() is False


async def test_a_reboot_that_does_not_come_needs_a_person_and_a_clear_withdraws_it(cluster, node, gpus, uuid):
    await node.inject_xid(uuid, 79)
    await cluster.let_pass(7 * 3600, step=7 * 3600)
    assert (await cluster.step()).message.startswith("nothing has acted on node-0.reboot-required")
    assert cluster.sentinel().exists()
    await gpus.clear_fault(uuid)
    await cluster.settle()
    assert ready(await cluster.gpu()).status == "True"
    assert cluster.sentinel().exists() is False


@pytest.mark.parametrize("is_first", [True, False])
async def test_anothers_request_for_a_reboot_stays(cluster, node, gpus, uuid, is_first):
    if is_first:
        cluster.sentinel().write_text("*** System restart required ***\n")
    await node.inject_xid(uuid, 79)
    await cluster.settle()
    cluster.sentinel().touch()
    await gpus.clear_fault(uuid)
    await cluster.settle()
    assert cluster.sentinel().exists()


async def test_a_drain_that_has_timed_out_does_not_keep_a_later_reboot_away(cluster, node, uuid):
    await cluster.admit("victim", uuid)
    await cluster.add_disruption_budget("default/all", {}, min_available=1)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(3600, step=1800)
    assert (await cluster.step()).reason == "NeedsPerson"
    cluster.store.delete(Key("poddisruptionbudgets", "default", "all"))
    await node.inject_xid(uuid, 79)
    await cluster.let_pass(12)
    assert cluster.sentinel().exists()


@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_a_gpu_is_burnt_in_however_its_fault_ends_after_an_attempt(cluster, node, kubelet, gpus, uuid):
    cluster.plan = lambda kind, _: (10, 0) if kind == BURN_IN else (0, 137)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    await gpus.clear_fault(uuid)
    await cluster.settle()
    assert (await cluster.step()).reason == "BurningIn"
    assert unhealthy(kubelet) == [uuid]
    await cluster.let_pass(12)
    assert unhealthy(kubelet) == []


@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_a_burn_in_that_cannot_start_needs_a_person(cluster, node, kubelet, uuid):
    await node.inject_xid(uuid, 79)
    await cluster.settle()
    await kubelet.stop()
    await node.reboot()
    await cluster.let_pass(3600, step=1800)
    assert (await cluster.step()).message.startswith("its burn-in cannot start: a pod may hold the GPU. Serial")


async def test_other_gpus_news_costs_a_drain_no_call(cluster, node, uuid):
    await cluster.admit("victim", uuid)
    await node.inject_xid(uuid, 48)
    await cluster.settle()
    for _ in range(5):
        await node.inject_xid(1, 31)
        await cluster.settle()
    assert cluster.api.calls.count(("GET", "/api/v1/pods")) == 1


async def test_anything_else_is_left_as_it_is_for_a_person(cluster, node, kubelet, gpus, uuid):
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 56)
    await node.set_vitals(1, pcie_width=4)
    await cluster.let_pass(12)
    assert cluster.evicted == []
    assert cluster.runs == []
    assert unhealthy(kubelet) == [uuid]
    for index, cause in enumerate(["Xid 56", "lanes"]):
        step, serial = await cluster.step(index), (await cluster.gpu(index)).status.hardware.serial
        assert step.reason == "NeedsPerson"
        assert serial
        assert f"Serial: {serial}" in step.message
        assert cause in step.message
    assert ("Warning", "NeedsPerson") in {(each["type"], each["reason"]) for each in cluster.events("Node")}
    await gpus.clear_fault(uuid)
    await cluster.settle()
    assert (await cluster.step()).reason == ""


@pytest.mark.repair("--readiness-gates=SiteReady")
async def test_cordons_gates_and_plain_objects_are_none_of_its_business(cluster, node, gpus, uuid):
    await gpus.set_condition(uuid, condition("SiteReady", True))
    await node.settle()
    await cluster.admit("job", uuid)
    await gpus.remove_condition(uuid, "SiteReady")
    await gpus.set_condition(uuid, condition("OperatorReady", False))
    await gpus.create(plain := plain_gpu("plain", "GPU-plain", [condition("XReady", False, **RESET)]))
    await cluster.let_pass(12)
    assert cluster.evicted == []
    assert cluster.runs == []
    assert (await cluster.step()).reason == ""
    assert statuses(await gpus.get(plain.key)) == {"XReady": "False"}


@pytest.mark.parametrize("is_lifted", [True, False])
async def test_a_clients_verdict_gets_one_reset_and_only_the_client_lifts_it(cluster, gpus, kubelet, uuid, is_lifted):
    await cluster.admit("victim", uuid)
    await gpus.set_condition(uuid, condition("MemoryReady", False, reason="Slow", **RESET))
    await cluster.let_pass(18)
    assert cluster.evicted == ["victim"]
    assert unhealthy(kubelet) == [uuid]
    assert (await cluster.step()).reason == "AwaitingMonitor"
    if is_lifted:
        await gpus.remove_condition(uuid, "MemoryReady")
    await cluster.let_pass(900, step=900)
    assert cluster.resets() == [uuid]
    assert (unhealthy(kubelet), (await cluster.step()).reason) == (([], "") if is_lifted else ([uuid], "NeedsPerson"))


@pytest.mark.repair(burn_in_command=BURN_IN)
async def test_a_failed_burn_in_keeps_it_out_even_with_repair_off_until_a_retry(cluster, node, kubelet, uuid):
    cluster.plan = lambda kind, _: (0, int(kind == BURN_IN))
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(6)
    assert (await cluster.step()).reason == "NeedsPerson"
    await cluster.restart_agent(mode=Mode.OFF)
    assert statuses(await cluster.gpu())[BURN_IN_READY] == "False"
    assert unhealthy(kubelet) == [uuid]

    cluster.plan = lambda *_: (0, 0)
    await cluster.restart_agent(mode=Mode.ON)
    await cluster.retry()
    await cluster.let_pass(6)
    assert [run.kind for run in cluster.runs] == ["reset", BURN_IN] * 2
    assert unhealthy(kubelet) == []


def protect(cluster, how):
    if how == "budget":
        budget = {"metadata": {}, "spec": {"selector": {"matchLabels": {}}}, "status": {"disruptionsAllowed": 0}}
        cluster.store.create(Key("poddisruptionbudgets", "default", "web"), budget)
    if how == "namespace":
        cluster.store.patch(Key("namespaces", "", "default"), {"metadata": {"labels": OPT_OUT}}, of_status=False)
    static = {"annotations": {"kubernetes.io/config.mirror": "x"}}
    return {"label": {"labels": OPT_OUT}, "annotation": {"annotations": OPT_OUT}, "static": static}.get(how, {})


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ("budget", "cannot be evicted: The disruption budget web"),
        ("namespace", "is in a namespace that has opted out"),
        ("label", "has opted out"),
        ("annotation", "has opted out"),
        ("static", "is a static pod"),
    ],
)
async def test_a_drain_that_cannot_finish_times_out_says_why_and_goes_on_later(cluster, node, uuid, how, why):
    await cluster.admit("job", uuid, **protect(cluster, how))
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(6)
    await node.inject_xid(1, 48)
    await cluster.let_pass(6)
    steps = [(await cluster.step(index)).reason for index in (0, 1)]
    assert steps == (["Draining", "Waiting"] if how == "budget" else ["WaitingForIdle", ""])  # Only one needs a turn.
    await cluster.let_pass(1800, step=1800)
    assert (await cluster.step()).message.startswith(f"its drain has timed out: default/job {why}")
    assert cluster.evicted == []
    assert cluster.resets() == [node.gpus[1]]
    await cluster.end("job")
    await cluster.let_pass(6)
    assert ready(await cluster.gpu()).status == "True"


async def test_after_a_budget_is_lifted_too_late_the_advised_retry_evicts(cluster, node, uuid):
    await cluster.admit("job", uuid, **protect(cluster, "budget"))
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(12)
    await cluster.let_pass(1800, step=1800)
    cluster.store.delete(Key("poddisruptionbudgets", "default", "web"))
    await cluster.let_pass(60, step=60)
    assert cluster.evicted == []
    assert action_with_advice(await cluster.gpu()).endswith(f"may now be evicted: device-ctl repair retry {uuid}")
    await cluster.retry()
    await cluster.let_pass(30)
    assert len(cluster.evicted) == 1
    assert ready(await cluster.gpu()).status == "True"


@pytest.mark.repair(gpus=1, max_attempts=1)
async def test_when_its_attempts_are_spent_the_advised_retry_asks_for_the_reboot(cluster, node, uuid):
    cluster.incurable.add(uuid)
    for xid in (48, 79):
        await node.inject_xid(uuid, xid)
        await cluster.let_pass(30)
    assert not cluster.sentinel().exists()
    assert action_with_advice(await cluster.gpu()).endswith(f"instead: device-ctl repair retry {uuid}")
    await cluster.retry()
    await cluster.let_pass(12)
    assert cluster.sentinel().exists()


async def test_no_retry_is_advised_for_a_reboot_that_is_only_a_warning(cluster, gpus, uuid):
    gpu = await gpus.get(uuid)
    gpu.status.recommended_action = "RESTART_BM"
    await gpus.update_status(gpu)
    await cluster.let_pass(12)
    assert (await cluster.step()).reason == "NeedsPerson"
    assert action_with_advice(await cluster.gpu()).endswith(f"device-ctl clear {uuid} --action")


def have_open(cluster, pid, program, minor):
    (process := cluster.proc() / str(pid)).joinpath("fd").mkdir(parents=True)
    (process / "cmdline").write_text(f"{program}\0--flag\0")
    (process / "fd/7").symlink_to(f"/dev/nvidia{minor}")
    return process / "fd/7"


async def test_a_process_in_the_way_is_named_and_costs_no_attempt(cluster, node, uuid):
    minor = (await cluster.gpu()).status.hardware.minor_number
    have_open(cluster, 10, "/usr/bin/nvidia-persistenced", minor)
    have_open(cluster, 11, "/usr/bin/other", f"{minor}0")
    descriptor = have_open(cluster, 12, "/usr/bin/dcgm-exporter", minor)
    await node.inject_xid(uuid, 48)
    await cluster.let_pass(600, step=600)
    assert (await cluster.step()).message == "it is open in dcgm-exporter (process 12)"
    descriptor.unlink()
    await node.set_processes(uuid, [4242])
    await cluster.let_pass(300, step=300)
    assert "it is in use by the host's process 4242" in (await cluster.step()).message
    assert cluster.runs == []
    await node.set_processes(uuid, [])
    await cluster.let_pass(300, step=300)
    assert cluster.resets() == [uuid]
    assert ready(await cluster.gpu()).status == "True"


async def test_a_warned_gpu_that_only_a_process_holds_is_not_to_be_cordoned(cluster, node, uuid):
    await node.set_processes(uuid, [4242])
    await node.set_vitals(uuid, remap_pending=True)
    await cluster.let_pass(12)
    assert "process 4242" in (await cluster.step()).message
    advice = action_with_advice(await cluster.gpu())
    assert advice == "COMPONENT_RESET: no pod holds it, and repair waits until you have seen to what its message names"


@pytest.mark.repair(profile="cube-mesh", gpus=8)
async def test_a_gpu_that_resets_only_with_its_peers_gets_a_reboot_and_a_warning_there_a_person(cluster, node, uuid):
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 48)
    await node.set_vitals(1, remap_pending=True)
    await cluster.let_pass(18)
    assert cluster.evicted == ["job"]
    assert cluster.runs == []
    assert cluster.sentinel().exists()
    assert "NVLink peers" in (await cluster.step()).message
    assert "NVLink peers, and a warning gets no reboot" in (await cluster.step(1)).message
    advice = action_with_advice(await cluster.gpu(1))
    assert "NVLink peers, so drain the node and reboot it" in advice
    assert "--gpu-reset" not in advice


@pytest.mark.repair(mode=Mode.DRY_RUN)
async def test_a_dry_run_only_records(cluster, node, uuid):
    await cluster.admit("job", uuid)
    await node.inject_xid(uuid, 48)
    await node.inject_xid(1, 79)
    await cluster.let_pass(12)
    assert cluster.evicted == []
    assert cluster.runs == []
    assert cluster.sentinel().exists() is False
    assert [each["message"].partition(": ")[2] for each in cluster.events("Gpu") if each["reason"] == "DryRun"] == [
        "repair would evict default/job, and reset it. Cause: Xid 48: double-bit ECC error",
        "repair would ask for a reboot. Cause: Xid 79: the GPU has fallen off the bus",
    ]
    assert not [path for _, path in cluster.api.calls if "gpu-repair" in path]


async def test_a_fault_of_the_node_gets_one_reboot_for_all_of_its_gpus(cluster, node, kubelet):
    await cluster.admit("job", node.gpus[1])
    await node.write_kernel_log("nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): 22003, Fatal, Link 00 NVLW fatal error")
    await cluster.let_pass(18)
    assert cluster.evicted == ["job"]
    assert cluster.sentinel().exists()
    (gpus_ready,) = cluster.store.get(Key("nodes", "", "node-0"))["status"]["conditions"]
    assert gpus_ready["reason"] == "RebootRequired"
    assert "SXid 22003" in gpus_ready["message"]

    await node.reboot()
    await cluster.let_pass(6)
    assert unhealthy(kubelet) == []
    assert len(json.loads(cluster.brake()["metadata"]["annotations"][repairs.REPAIRS])) == 1


async def test_nothing_is_repaired_while_the_whole_node_is_cordoned(cluster, node, uuid):
    await cluster.admit("job", uuid)
    async with node.clientset() as clientset:
        nodes = clientset.device_v1alpha1.gpu_nodes
        await nodes.set_condition("node-0", condition("OperatorReady", False, message="new cables"))
        await node.inject_xid(uuid, 48)
        await cluster.let_pass(60, step=30)
        assert (cluster.evicted, cluster.runs) == ([], [])
        assert "the node is cordoned: new cables" in (await cluster.step()).message
        await nodes.remove_condition("node-0", "OperatorReady")
    await cluster.let_pass(60)
    assert (cluster.evicted, cluster.resets()) == (["job"], [uuid])


async def test_no_gpu_is_reset_for_a_network_port(cluster, tmp_path):
    (config := tmp_path / "config.yaml").write_text("health: {checks: {nicDown: {action: fail}}}")
    async with RepairCluster(f"--config-file={config}") as strict:
        for each in (cluster, strict):
            await each.admit("job", each.nodes["node-0"].gpus[0])
            await each.nodes["node-0"].set_nic("mlx5_0", state="Down")
            await each.let_pass(600, step=200)
            assert (each.evicted, each.runs) == ([], [])
        assert len(unhealthy(strict.kubelets["node-0"])) == 1
