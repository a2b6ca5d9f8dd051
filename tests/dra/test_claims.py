"""Prepare and Unprepare, and claims as holders."""

import asyncio
import json
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi_client.job import this_pod
from deviceapi_fake import FakeCluster, FakePod, FakeServer
from tests.dra.conftest import GPU_CONFIG, with_time_passing

SLICED = {"strategy": "TimeSlicing"}


def specs(dra):
    return list(Path(dra.server.cdi_root).glob("*-claim_*"))


@pytest.mark.parametrize(
    ("device", "options", "refusal"),
    [
        ("gpu-9", {}, "no device 'gpu-9'"),
        ("gpu-0", {"pool": "other-node"}, "in the pool 'other-node'"),
        ("gpu-0", {"config": GPU_CONFIG | {"sharing": {"strategy": "MPS"}}}, "sharing 'MPS' is not supported"),
        ("gpu-0", {"config": GPU_CONFIG | {"kind": "OtherConfig"}}, "'OtherConfig' is not supported"),
        ("gpu-0", {"config": GPU_CONFIG | {"sharing": SLICED | {"timeSlicingConfig": {"interval": "1s"}}}}, "'1s'"),
        ("gpu-0", {"config": GPU_CONFIG | {"sharing": SLICED | {"interval": "Long"}}}, "unknown field `interval`"),
        ("gpu-0", {"config": GPU_CONFIG | {"shareing": {}}}, "unknown field 'shareing'"),
        ("gpu-0", {"config": ["text"]}, "apiVersion"),
    ],
)
async def test_a_claim_is_refused_by_name_and_alone(dra, device, options, refusal):
    bad, good = await dra.prepare(dra.claim("bad", device, **options), dra.claim("good", "gpu-1", config=GPU_CONFIG))
    assert refusal in bad
    assert good == ""
    assert await dra.holders(0) == []
    assert await dra.holders(1) == ["default/good"]
    assert len(specs(dra)) == 1


async def test_a_claim_that_was_replaced_or_is_misnamed_is_refused(dra):
    replaced, misnamed = dra.claim("one", "gpu-0"), dra.claim("two", "gpu-1")
    dra.delete(replaced)
    dra.claim("one", "gpu-0")
    misnamed.uid = "../../etc"
    assert await dra.prepare(replaced, misnamed) == [
        "the claim has been replaced by another of its name",
        "that is not a claim's namespace, name and UID",
    ]


async def test_prepare_judges_from_the_node_and_only_an_admin_gets_a_faulty_gpu(dra):
    user, admin = dra.claim("user", "gpu-0"), dra.claim("admin", "gpu-0", adminAccess=True)
    await dra.server.inject_xid(0, 48)
    assert ["out of service" in each for each in await dra.prepare(user, admin)] == [True, False]
    assert await dra.holders() == []
    await dra.unprepare(admin)
    async with dra.gpus.released(dra.server.gpus[0]):
        assert "the driver is released" in (await dra.prepare(admin))[0]


async def test_a_prepared_claim_holds_its_gpu_across_a_restart_and_not_across_a_reboot(dra):
    claim = dra.claim("job", "gpu-0")
    assert await dra.prepare(claim) == await dra.prepare(claim) == [""]
    (spec,) = specs(dra)
    text = spec.read_text()
    await dra.server.stop()
    spec.unlink()
    await dra.server.start()
    assert await dra.holders() == ["default/job"]
    assert spec.read_text() == text
    with pytest.raises(errors.FailedPrecondition, match="default/job-pod"):
        async with dra.gpus.released(dra.server.gpus[0]):
            pass
    await dra.server.reboot()
    assert await dra.holders() == []
    await dra.unprepare(claim)
    assert specs(dra) == []


async def test_a_claim_that_cannot_be_stored_is_not_prepared_and_one_still_ends(dra):
    first, second = dra.claim("first", "gpu-0"), dra.claim("second", "gpu-1")
    await dra.prepare(first)
    with dra.server.full_disk():
        assert await dra.prepare(second) != [""]
        await dra.unprepare(first)
    await dra.server.run_for(10)
    assert await dra.holders(0) == []
    assert await dra.holders(1) == []


async def test_a_held_gpu_is_waited_for_and_never_given_twice(dra):
    first, second, third = (dra.claim(name, "gpu-0") for name in ("first", "second", "third"))
    await dra.prepare(first)
    assert "still held by the claim default/first" in (await with_time_passing(dra, dra.prepare(second)))[0]
    waiting = asyncio.create_task(dra.prepare(second, third))
    await dra.unprepare(first)
    assert sorted(map(bool, await with_time_passing(dra, asyncio.wait_for(waiting, 30)))) == [False, True]
    assert len(await dra.holders()) == 1


async def test_a_stale_claim_gives_way_to_the_next_and_goes_by_itself(dra):
    old, forgotten = dra.claim("old", "gpu-0"), dra.claim("forgotten", "gpu-1")
    await dra.prepare(old, forgotten)
    dra.delete(old)
    assert await with_time_passing(dra, dra.prepare(dra.claim("new", "gpu-0"))) == [""]
    dra.delete(forgotten)
    await dra.server.run_for(125)
    assert await dra.holders(0) == ["default/new"]
    assert await dra.holders(1) == []
    assert len(specs(dra)) == 1


async def test_a_claim_that_is_deleted_holds_its_gpu_while_its_pod_runs(dra):
    await dra.kubelet.admit("job", device_ids=dra.server.gpus[:1])
    (key,) = (key for key in dra.cluster.store.objects if key.plural == "resourceclaims")
    dra.cluster.store.delete(key)
    await dra.server.run_for(125)
    (held,) = (await dra.gpus.get(dra.server.gpus[0])).status.allocations
    assert held.pod == "job"
    assert held.container == "main"
    assert held.claim == "default/job-main"


async def test_a_stale_claim_goes_though_a_namesake_runs_and_names_no_namesake_of_its_pod(dra):
    await dra.prepare(old := dra.claim("job", "gpu-0"))
    dra.delete(old)
    await dra.prepare(new := dra.claim("job", "gpu-1"))
    dra.list_as_running(new, "gpu-1")
    (held,) = (await dra.gpus.get(dra.server.gpus[0])).status.allocations
    assert held.pod == "job-pod"
    assert held.pod_uid == "uid-of-job"
    await dra.server.run_for(125)
    assert await dra.holders(0) == []
    assert await dra.holders(1) == ["default/job"]


@pytest.mark.parametrize("is_admin", [False, True])
async def test_a_claim_that_another_driver_prepared_holds_its_gpu_unless_it_is_a_monitors(dra, is_admin):
    dra.list_as_running(dra.claim("earlier", "gpu-0", adminAccess=is_admin), "gpu-0")
    await dra.server.run_for(11)
    (error,) = await with_time_passing(dra, dra.prepare(dra.claim("new", "gpu-0")))
    assert bool(error) == (not is_admin)
    assert await dra.holders() == ["default/new" if is_admin else "default/earlier"]


async def test_a_monitors_claim_keeps_no_new_mig_device_out(start):
    dra = await start(profile="a100-mig", gpus=1)
    await dra.prepare(monitor := dra.claim("monitor", *dra.listed(), adminAccess=True))
    dra.list_as_running(monitor, *dra.listed())
    await dra.server.set_mig_devices(0, ["7g.40gb"])
    await dra.server.run_for(15)
    assert await dra.holders() == []
    assert len(dra.listed()) == 1


async def test_only_a_pod_that_claims_gds_gets_it(start):
    dra = await start("--auxiliary-resources=gds")
    await dra.kubelet.admit("plain")
    (plain,) = specs(dra)
    await dra.kubelet.admit("storage", {"nvidia.com/gpu": 1, "nvidia.com/gds": 1})
    (storage,) = set(specs(dra)) - {plain}
    assert ["/dev/nvidia-fs0" in json.dumps(json.loads(each.read_text())) for each in (plain, storage)] == [False, True]


@pytest.mark.parametrize(("resource", "profile"), [("nvidia.com/gpu", "h100"), ("nvidia.com/mig-1g.5gb", "a100-mig")])
def test_this_pod_finds_what_it_claimed(resource, profile):
    server = FakeServer("--dra", "--auxiliary-resources=gds", profile=profile)
    with FakePod({resource: 2, "nvidia.com/gds": 1}, server=server) as fake:
        gpus = fake.run(fake.clientset.device_v1alpha1.gpus.list()).items
        held, pod = {each.device_uuid for gpu in gpus for each in gpu.status.allocations}, this_pod()
        assert len(held) == 2
        assert {device.uuid for device in pod.devices} == held
        assert pod.gds is True
        assert pod.gdrcopy is False
        assert pod.problems() == []


async def test_the_fleet_view_shows_the_claims_pod():
    async with FakeCluster("--dra", nodes=1, gpus=1) as cluster, cluster.clientset() as clientset:
        async with cluster.nodes["node-0"].kubelet() as kubelet:
            await kubelet.admit("job")
            await cluster.run_for(10)
            (gpu,) = (await clientset.device_v1alpha1.gpus.list()).items
        assert [(each.pod, each.claim) for each in gpu.status.allocations] == [("job", "default/job-main")]
