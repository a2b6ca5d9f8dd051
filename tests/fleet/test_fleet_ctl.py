import pytest

from deviceapi.errors import Invalid
from deviceapi_client import Clientset
from deviceapi_fake import FakeCluster
from tests.support.commands import call, call_ctl
from tests.support.helpers import ready


@pytest.fixture
def ctl(cluster):
    async def ctl(*arguments, code=0):
        done = await call_ctl("--cluster", *arguments, KUBECONFIG=cluster.kubeconfig)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    return ctl


async def test_not_ready_and_doctor_show_faults_and_silent_nodes(ctl, cluster, node, gpus, uuid):
    await node.inject_xid(uuid, 79)
    await gpus.wait_for(uuid, condition="Ready", status="False", timeout=30)
    await cluster.stop_agent("node-1")
    header, *rows = (line.split() for line in (await ctl("get", "gpus", "--not-ready")).splitlines())
    assert header[:4] == ["NODE", "INDEX", "NAME", "READY"]
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("node-0", "0", "False"),
        ("node-1", "0", "Unknown"),
        ("node-1", "1", "Unknown"),
    ]
    report = await ctl("doctor", code=1)
    assert "the agent of node-1 is silent" in report
    assert "Xid 79" in report
    assert (await ctl("cordon", "0", "1", "--node=node-1", code=4)).count("node-1 has not obeyed yet") == 2
    assert "no agent has reported a node typo" in await ctl("get", "gpus", "--not-ready", "--node=typo", code=3)


async def test_kubectls_column_has_a_warnings_action_as_device_ctl_does(ctl, cluster, admin, node, gpus, uuid):
    await node.set_vitals(uuid, remap_pending=True)
    await gpus.wait_for(uuid, condition="device.nvidia.com/Degraded", status="True", timeout=30)
    mirror = await admin.get(f"/apis/device.nvidia.com/v1alpha1/gpus/node-0.{uuid.lower()}")
    assert (mirror["status"]["summary"]["ready"], mirror["status"]["summary"]["action"]) == ("True", "COMPONENT_RESET")
    assert "COMPONENT_RESET" in await ctl("get", "gpus")


@pytest.mark.parametrize("cluster", ["fake"], indirect=True)
async def test_the_cluster_shows_a_fault_and_the_failing_disk_that_cannot_store_it(
    ctl, cluster, admin, node, gpus, uuid
):
    with node.full_disk():
        await node.inject_xid(uuid, 79)
        await cluster.settle()
        assert ready(await gpus.get(uuid)).status == "False"
        (condition,) = (await admin.get("/api/v1/nodes/node-0"))["status"]["conditions"]
        assert condition["status"] == "False"
        report = await ctl("doctor", code=1)
        assert "Xid 79" in report
        assert "disk is full" in report


async def test_a_cordon_from_afar_is_obeyed_watched_and_told(ctl, cluster, local, uuid, processes):
    watching = processes.start("device-ctl", f"--kubeconfig={cluster.kubeconfig}", "get", "gpus", "--not-ready", "-w")
    assert "cordoned" in await ctl("--node", "node-0", "cordon", "0", "--reason", "smoke")
    assert ready(await local.get(uuid)).status == "False"
    await watching.logs("OperatorReady: smoke")
    assert "OperatorReady is False: smoke" in await ctl("describe", "gpu", uuid[:12])
    await ctl("uncordon", uuid)
    await watching.logs(" True ")
    assert len({line.split()[2] for line in watching.log.splitlines()[1:]}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cluster", "top"], "needs the node's own socket"),
        (["--cluster", "apply"], "exec -i -n NAMESPACE POD -c nvidia-device-plugin -- device-ctl apply -f - < FILE"),
        (["get", "gpus", "--node=a"], "--node takes --cluster"),
        (["--context=a", "get", "gpus"], "cannot tell how to reach the cluster"),
    ],
)
def test_wrong_usage_is_named(arguments, message, folder):
    assert message in call("device-ctl", *arguments, KUBECONFIG=f"{folder}/none").stderr


@pytest.mark.parametrize("nothing", ["", "# Nothing yet.\n"])
async def test_an_empty_kubeconfig_is_passed_over_and_a_broken_one_is_named(folder, nothing):
    (empty := folder / "empty").write_text(nothing)
    (broken := folder / "broken").write_text("clusters:\n\t- name: a\n")
    async with (
        FakeCluster(nodes=1, gpus=1) as cluster,
        Clientset.for_cluster(kubeconfig=f"{empty}:{cluster.kubeconfig}") as clientset,
    ):
        assert len((await clientset.device_v1alpha1.gpus.list()).items) == 1
    for path, cause in ((empty, "or it is empty"), (broken, f'"{broken}", line 2')):
        with pytest.raises(Invalid, match=cause):
            await Clientset.for_cluster(kubeconfig=path).__aenter__()
