"""Time-slicing under DRA: shares from the config file, and intervals from claims."""

import pytest

from deviceapi_fake import AdmissionError, FakeServer
from deviceapi_server.dra.time_slices import RETRY_SECONDS
from deviceapi_server.driver.interface import DriverError
from deviceapi_server.driver.smi import set_time_slice
from tests.dra.conftest import GPU_CONFIG, problems, with_time_passing
from tests.support.helpers import inside

SHARED = "nvidia.com/gpu.shared"
SHARES = "fake-node/shares-0"


def sliced(replicas, name="gpu", more=""):
    return f"sharing: {{timeSlicing: {{resources: [{{name: {name}, replicas: {replicas}{more}}}]}}}}"


def every(interval):
    return GPU_CONFIG | {"sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}}


def intervals(dra):
    set_ever = inside(dra.server).node.time_slices
    return [set_ever.get(uuid) for uuid in dra.server.gpus]


@pytest.fixture
def config(folder):
    return folder / "config"


@pytest.fixture
def start_with(start, config):
    def start_with(text, *flags, **options):
        config.write_text(text)
        return start(f"--config-file={config}", *flags, **options)

    return start_with


async def test_claims_of_two_namespaces_share_a_gpu_and_a_whole_claim_gets_another(start_with):
    dra = await start_with(sliced(2, more=", devices: [0]"), "--per-gpu-resources")
    assert list(dra.listed()) == ["gpu-1"]
    assert {each["attributes"]["type"]["string"] for each in dra.listed(SHARES).values()} == {"shared-gpu"}
    await dra.kubelet.admit("a", {SHARED: 1}, namespace="one")
    await dra.kubelet.admit("b", {SHARED: 1}, namespace="two")
    await dra.kubelet.admit("whole")
    assert await dra.holders(0) == ["one/a-main", "two/b-main"]
    assert await dra.holders(1) == ["default/whole-main"]
    with pytest.raises(AdmissionError):
        await dra.kubelet.admit("third", {SHARED: 1})
    assert await problems(dra) == {}


@pytest.mark.parametrize(("policy", "minors"), [("distributed", "0101"), ("packed", "0011")])
async def test_shares_are_listed_in_the_order_of_the_allocation_policy(start_with, policy, minors):
    dra = await start_with(sliced(2), f"--shared-devices-allocation-policy={policy}")
    assert "".join(name.split("-")[1] for name in dra.listed(SHARES)) == minors


async def test_a_fault_takes_out_every_share_in_every_slice(start_with):
    dra = await start_with(sliced(100), "--dra-taints")
    assert [len(dra.listed(f"fake-node/shares-{number}")) for number in range(2)] == [128, 72]
    late = dra.claim("late", "gpu-0-share-7", pool=SHARES)
    await dra.server.inject_xid(0, 48)
    await dra.server.settle()
    assert set(dra.kubelet.devices(SHARED)) == {f"{dra.server.gpus[1]}::{number}" for number in range(100)}
    assert "out of service" in (await dra.prepare(late))[0]


async def test_mig_devices_are_shared_by_profile(start_with):
    dra = await start_with(sliced(2, "mig-1g.5gb"), profile="a100-mig", gpus=1)
    resource = "nvidia.com/mig-1g.5gb.shared"
    ids = sorted(dra.kubelet.devices(resource))[:2]
    for pod, id in zip("ab", ids, strict=True):
        await dra.kubelet.admit(pod, {resource: 1}, device_ids=[id])
    await dra.server.settle()
    held = (await dra.gpus.get(dra.server.gpus[0])).status.allocations
    assert [each.device_uuid for each in held] == [ids[0].partition("::")[0]] * 2


@pytest.mark.parametrize("was_shared", [False, True])
async def test_a_held_gpu_is_not_offered_in_a_new_form_until_its_claims_end(start_with, config, was_shared):
    texts = ["version: v1", sliced(2)]
    resources = ["nvidia.com/gpu", SHARED]
    dra = await start_with(texts[was_shared], gpus=1)
    await dra.kubelet.admit("earlier", {resources[was_shared]: 1})
    config.write_text(texts[not was_shared])
    await dra.server.reload()
    await dra.server.settle()
    assert dra.kubelet.allocatable(resources[not was_shared]) == 0
    stale = dra.claim("stale", "gpu-0") if was_shared else dra.claim("stale", "gpu-0-share-0", pool=SHARES)
    assert "still held by the claim default/earlier-main" in (await with_time_passing(dra, dra.prepare(stale)))[0]
    await dra.kubelet.end("earlier")
    await dra.kubelet.wait_for_allocatable(1 if was_shared else 2, resources[not was_shared])


async def test_claims_from_earlier_sharing_settings_are_prepared_again_after_a_reboot(start_with, config):
    dra = await start_with(sliced(2))
    claims = [dra.claim(f"job-{number}", f"gpu-0-share-{number}", pool=SHARES) for number in range(2)]
    assert await dra.prepare(*claims) == ["", ""]
    config.write_text("version: v1")
    await dra.server.reboot()
    await dra.server.settle()
    assert [await dra.prepare(each) for each in claims] == [[""], [""]]
    await dra.server.settle()
    assert list(dra.listed()) == ["gpu-1"]


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        (sliced(2).replace("timeSlicing", "mps"), "use sharing.timeSlicing"),
        (sliced(129), "at most 128 replicas"),
        (sliced(2, more=", rename: small"), "select by attribute"),
        ("resources: {gpus: [{pattern: '*', name: any}]}", "select by attribute"),
    ],
)
async def test_what_dra_lacks_is_refused_with_advice(config, text, refusal):
    config.write_text(text)
    with pytest.raises(ValueError, match=refusal):
        async with FakeServer("--dra", "--per-gpu-resources", f"--config-file={config}"):
            pass


async def test_an_interval_is_set_before_prepare_returns_and_put_back_by_unprepare(dra):
    long, default = dra.claim("long", "gpu-0", config=every("Long")), dra.claim("d", "gpu-1", config=every("Default"))
    assert await dra.prepare(long, default) == ["", ""]
    assert intervals(dra) == ["Long", None]
    await dra.unprepare(long, default)
    assert intervals(dra) == ["Default", None]


async def test_the_shortest_interval_of_a_gpus_claims_wins(start_with):
    dra = await start_with(sliced(3), gpus=1)
    long, short, plain = (
        dra.claim(f"job-{number}", f"gpu-0-share-{number}", pool=SHARES, config=config)
        for number, config in enumerate((every("Long"), every("Short"), None))
    )
    assert await dra.prepare(long, short, plain) == ["", "", ""]
    assert intervals(dra) == ["Short"]
    await dra.prepare(dra.claim("admin", "gpu-0-share-0", pool=SHARES, config=every("Short"), adminAccess=True))
    await dra.unprepare(short)
    assert intervals(dra) == ["Long"]
    await dra.unprepare(long)
    assert intervals(dra) == ["Default"]


async def test_an_interval_that_cannot_be_put_back_is_reported_and_retried_even_after_a_restart(dra):
    await dra.prepare(claim := dra.claim("job", "gpu-0", config=every("Medium")))
    node = inside(dra.server).node
    node.failing |= {dra.server.gpus[0]}
    await dra.unprepare(claim)
    assert "to Default: nvidia-smi cannot reach" in (await problems(dra))["TimeSlicesReady"]
    await dra.server.restart()
    node.failing = frozenset()
    await dra.server.run_for(RETRY_SECONDS + 1)
    assert intervals(dra) == ["Default", None]
    (gpu_node,) = (await dra.clientset.device_v1alpha1.gpu_nodes.list()).items
    assert gpu_node.status.time_slice_intervals == {}


async def test_no_interval_is_set_while_a_gpu_is_released(dra):
    await dra.prepare(claim := dra.claim("job", "gpu-0", config=every("Long")))
    async with dra.gpus.released(dra.server.gpus[1]):
        await dra.unprepare(claim)
        assert intervals(dra) == ["Long", None]
    await dra.server.run_for(RETRY_SECONDS + 1)
    assert intervals(dra) == ["Default", None]


def test_the_driver_roots_own_nvidia_smi_sets_the_interval(tmp_path):
    (program := tmp_path / "usr/bin/nvidia-smi").parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\necho "$*" >>{tmp_path}/calls\ntest "$2" != GPU-b || ! echo Not Supported\n')
    program.chmod(0o755)
    set_time_slice(tmp_path, "GPU-a", "Medium")
    assert (tmp_path / "calls").read_text() == "-i GPU-a -c DEFAULT\ncompute-policy -i GPU-a --set-timeslice 2\n"
    with pytest.raises(DriverError, match="ended with 1: Not Supported"):
        set_time_slice(tmp_path, "GPU-b", "Short")
