"""Excluding GPUs, naming resources by product, and sharing only some."""

import contextlib
import json

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceapi.conditions import find_condition
from deviceapi_fake import FakeServer
from deviceapi_fake._profiles import load_profile
from deviceapi_server.config.settings import Settings
from deviceapi_server.config.sharing import Naming, NamingRule, Sharing, SharingRule
from deviceapi_server.node.model.assignments import assign
from deviceapi_server.node.model.devices import KnownGpu
from tests.support.helpers import allocate, checks, ready, unhealthy, until

GPU = "nvidia.com/gpu"
PROFILE = {"gpus": [{"product": "NVIDIA L4", "count": 2}, {"product": "NVIDIA A100-SXM4-40GB", "count": 2}]}
BY_PRODUCT = {"resources": {"gpus": [{"pattern": "*A100*", "name": "a100"}]}}
OPT_IN = {"flags": {"perGpuResources": True}}


def sliced(*entries, method="timeSlicing"):
    return {"sharing": {method: {"resources": [{"name": "gpu", "replicas": 2} | each for each in entries]}}}


@pytest.fixture
def serving(folder):
    (folder / "node.json").write_text(json.dumps(PROFILE))

    def configure(config):
        (folder / "config.json").write_text(json.dumps(config))

    @contextlib.asynccontextmanager
    async def serving(config, *flags, profile=folder / "node.json"):
        configure(config)
        server = FakeServer(f"--config-file={folder}/config.json", *flags, profile=profile)
        async with server, server.kubelet() as kubelet, server.clientset() as clientset:
            yield server, kubelet, clientset

    serving.configure = configure
    return serving


async def offered(clientset):
    (node,) = (await clientset.device_v1alpha1.gpu_nodes.list()).items
    return {each.name.removeprefix("nvidia.com/"): (each.healthy, each.devices) for each in node.status.resources}


async def test_an_excluded_gpu_is_monitored_and_says_why_it_is_not_offered(serving):
    second = list(load_profile("l4", 2, "fake-node").gpus)[1]
    async with serving({}, f"--exclude-gpus=0, {second.upper()},00000000:1E:00.0") as (server, kubelet, clientset):
        assert list(kubelet.devices()) == [server.gpus[3]]
        gpu = await clientset.device_v1alpha1.gpus.get(server.gpus[0])
        assert ready(gpu).status == "True"
        assert find_condition(gpu, "device.nvidia.com/Offered").reason == "Excluded"
        assert {each.status for each in (await checks(clientset)).values()} == {"True"}
        await server.inject_xid(0, 79)
        assert ready(await clientset.device_v1alpha1.gpus.get(server.gpus[0])).status == "False"


async def test_a_node_whose_gpus_are_all_excluded_is_ready(serving):
    async with serving({"flags": {"excludeGpus": [0, 1, 2, 3]}}) as (_, _, clientset):
        assert await offered(clientset) == {}
        assert (await checks(clientset))["Ready"].status == "True"


@pytest.mark.parametrize(
    ("config", "resources"),
    [
        (BY_PRODUCT | sliced({"devices": [0], "rename": "small"}), {"gpu": 8}),
        ({"resources": "nonsense"} | sliced({"devices": {"a": 1}, "rename": ["b"]}), {"gpu": 8}),
        (OPT_IN | BY_PRODUCT, {"gpu": 2, "a100": 2}),
        (OPT_IN | {"Resources": {"GPUs": [{"Pattern": "NVIDIA L[4]", "name": "no"}]}}, {"gpu": 4}),
        (
            OPT_IN | BY_PRODUCT | sliced({"name": "a100", "devices": 1, "rename": "half"}),
            {"gpu": 2, "a100": 1, "half": 2},
        ),
        (OPT_IN | sliced({"devices": ["1", "0000:1e:00.0"]}), {"gpu": 6}),
        (OPT_IN | sliced({"devices": [0], "rename": "a"}, {"replicas": 3, "rename": "b"}), {"a": 2, "b": 9}),
    ],
)
async def test_the_config_names_and_shares_only_on_request(serving, config, resources):
    async with serving(config) as (_, _, clientset):
        assert await offered(clientset) == {name: (count, count) for name, count in resources.items()}


async def test_mig_devices_are_named_by_profile_and_shared_by_index(serving):
    config = OPT_IN | {"resources": {"mig": [{"pattern": "1g.*", "name": "small"}]}}
    config |= sliced({"name": "small", "devices": ["0:0", 1], "rename": "tiny"})
    async with serving(config, "--mig-strategy=mixed", profile="a100-mig") as (_, _, clientset):
        counts = {name: count for name, (count, _) in (await offered(clientset)).items()}
    assert counts == {"small": 6, "tiny": 6, "mig-2g.10gb": 1, "mig-3g.20gb": 1}


@pytest.mark.parametrize("by_restart", [False, True])
@pytest.mark.parametrize("is_init", [False, True])
@pytest.mark.parametrize(
    ("after", "resource", "held"),
    [(OPT_IN | BY_PRODUCT, "nvidia.com/a100", ["{}"]), (sliced({}), GPU, ["{}::0", "{}::1"])],
)
async def test_new_settings_give_no_held_gpu_to_a_second_pod(serving, after, resource, held, is_init, by_restart):
    async with serving({}) as (server, kubelet, clientset):
        await kubelet.admit("job", device_ids=[uuid := server.gpus[2]], init=is_init)
        serving.configure(after)
        await (server.restart() if by_restart else server.reload())
        await server.settle()
        ids = [each.format(uuid) for each in held]
        assert unhealthy(kubelet, resource) == ids
        assert not any(each.get(ids[0]) == "Healthy" for each in kubelet.device_lists[resource])
        why = find_condition(await clientset.device_v1alpha1.gpus.get(uuid), "device.nvidia.com/Offered")
        assert "a pod holds it as nvidia.com/gpu" in why.message
        await kubelet.end("job")
        await server.settle()
        assert unhealthy(kubelet, resource) == []


@pytest.mark.parametrize(("is_init", "flags"), [(True, []), (False, []), (False, ["--pod-resources-socket=/none"])])
async def test_a_first_start_never_offers_a_gpu_that_the_kubelet_has_under_another_name(serving, is_init, flags):
    async with serving({}, "--datastore-endpoint=memory", *flags) as (server, kubelet, _):
        await kubelet.admit("job", device_ids=[uuid := server.gpus[2]], init=is_init)
        await server.stop()
        serving.configure(OPT_IN | BY_PRODUCT)
        await server.start()
        await server.settle()
        assert {each[uuid] for each in kubelet.device_lists["nvidia.com/a100"]} == {"Unhealthy"}
        assert unhealthy(kubelet, "nvidia.com/a100") == [uuid]


async def test_with_no_list_of_pods_only_an_allocation_that_the_kubelet_kept_withholds(serving):
    async with serving({}, "--pod-resources-socket=/none") as (server, kubelet, _):
        await allocate(kubelet, server.gpus[0])
        await kubelet.admit("job", device_ids=[server.gpus[1]])
        serving.configure(sliced({}))
        await server.reload()
        await server.settle()
        assert unhealthy(kubelet) == [f"{server.gpus[1]}::0", f"{server.gpus[1]}::1"]


@pytest.mark.parametrize(("replica", "withheld"), [(1, 0), (3, 2)])
async def test_fewer_replicas_are_withheld_while_one_that_has_gone_is_held(serving, replica, withheld):
    async with serving(sliced({"replicas": 4})) as (server, kubelet, _):
        await kubelet.admit("job", device_ids=[f"{server.gpus[0]}::{replica}"])
        serving.configure(sliced({}))
        await server.reload()
        await server.settle()
        assert len(unhealthy(kubelet)) == withheld


async def test_a_resource_that_turns_to_mps_is_not_offered_before_its_daemon_answers(serving, folder):
    async with serving({}, f"--mps-root={folder}") as (server, kubelet, _):
        serving.configure(sliced({}, method="mps"))
        await server.reload()
        await until(lambda: not kubelet.allocatable())
        assert not any("::" in id for each in kubelet.device_lists[GPU] for id in each)


async def test_a_gpu_that_was_shared_is_given_whole_only_when_its_last_pod_has_ended(serving):
    async with serving(sliced({})) as (server, kubelet, _):
        await kubelet.admit("job", device_ids=[f"{server.gpus[0]}::1"])
        serving.configure({})
        await server.reload()
        await server.settle()
        assert unhealthy(kubelet) == [server.gpus[0]]
        with pytest.raises(grpc.aio.AioRpcError, match="a pod holds it as a replica"):
            await allocate(kubelet, server.gpus[0])


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"flags": {"excludeGpus": [9]}}, "--exclude-gpus names 9"),
        (
            OPT_IN | {"resources": {"gpus": [{"pattern": "A100", "name": "a"}]}},
            "'A100' matches nothing; this node has NVIDIA A100",
        ),
        (OPT_IN | sliced({"devices": [0, 7]}), "sharing names the device 7"),
        (OPT_IN | sliced({"devices": [0]}, {"devices": [0]}), "or is shared by an earlier entry"),
        (OPT_IN | sliced({"devices": 5}), "asks for 5 of nvidia.com/gpu, and 4 are left"),
    ],
)
async def test_what_matches_nothing_is_a_warning(serving, caplog, config, warning):
    async with serving(config) as (_, kubelet, _):
        assert kubelet.allocatable() >= 4
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("config", "refusal"),
    [
        ({"flags": {"excludeGpus": ["first"]}}, "is not a GPU's index, UUID or PCI address"),
        (OPT_IN | {"resources": {"gpus": [{"pattern": "*"}]}}, r"resources\.gpus\[0\]: .*`name`"),
        (OPT_IN | {"resources": {"gpus": [{"pattern": "*", "name": "A 100"}]}}, "is not a resource's name"),
        (OPT_IN | sliced({"rename": "gds"}), "an auxiliary resource"),
        (OPT_IN | sliced({"devices": 0}), r"resources\[0\]\.devices: '0' is not all, a count above 0, or a list"),
        (OPT_IN | sliced({"devices": [0]}, method="mps"), "must share all of nvidia.com/gpu alike"),
    ],
)
async def test_a_bad_setting_is_refused_by_its_place(serving, config, refusal):
    with pytest.raises(ValueError, match=refusal):
        async with serving(config, "--mps-root=/run/mps"):
            pass


NAMES = st.sampled_from([GPU, "nvidia.com/a", "nvidia.com/b", "nvidia.com/mig-1g.5gb"])
NAMING = st.lists(st.builds(NamingRule, st.sampled_from(["*", "*A100*", "1g*"]), NAMES), max_size=2).map(tuple)
CHOICE = st.none() | st.integers(1, 9) | st.lists(st.sampled_from(["0", "1", "0:1", "1:0"]), min_size=1).map(tuple)


@given(
    st.builds(Naming, NAMING, NAMING),
    st.lists(st.builds(SharingRule, NAMES, st.integers(2, 3), NAMES, CHOICE), max_size=3),
    st.sampled_from(["none", "mixed"]),
)
def test_under_any_rules_each_device_has_exactly_one_name(naming, rules, strategy):
    gpus = [KnownGpu(uuid, hardware, True) for uuid, hardware in load_profile("a100-mig", 2, "n").gpus.items()]
    assigned = assign(gpus, Settings(naming=naming, sharing=Sharing(tuple(rules)), mig_strategy=strategy))
    assert len({each.device.uuid for each in assigned}) == len(assigned) == (2 if strategy == "none" else 11)
