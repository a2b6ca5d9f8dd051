"""A problem that lasts fails a check, which leaves the server ready and ends with the problem."""

import errno
from pathlib import Path

import pytest

from deviceapi.errors import Forbidden
from deviceapi.owners import set_owner
from deviceapi_fake import FakeServer
from deviceapi_fake._cluster_store import Key
from deviceapi_server.node.holders.tracker import UNKNOWN_SECONDS
from deviceapi_server.node.kinds.gpu_rules import GpuRules
from deviceapi_server.system import descriptors
from tests.support.commands import call_ctl
from tests.support.helpers import checks, condition, inside, plain_gpu, until

pytestmark = [pytest.mark.usefixtures("loop_errors"), pytest.mark.device_server(gpus=1)]


async def failing(server):
    await server.settle()
    async with server.clientset() as clientset:
        return {name: each.message for name, each in (await checks(clientset)).items() if each.status != "True"}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("flags: {migStrategie: mixed}", "is unknown and ignored"),
        ("sharing: {timeSlicing: {resources: [{name: nvidia.com/gpus, replicas: 2}]}}", "does not have"),
    ],
)
async def test_a_setting_that_does_nothing_is_a_warning_of_doctor(folder, text, complaint):
    (config := folder / "config.yaml").write_text(text)
    async with FakeServer(f"--config-file={config}", gpus=1) as server, server.kubelet():
        assert list(await failing(server)) == ["SettingsReady"]
        done = await call_ctl("--target", server.target, "doctor")
        (row,) = [line for line in done.stdout.splitlines() if complaint in line]
        assert row.split()[:2] == ["warn", "settings"]
        assert done.returncode == 0
        config.write_text("version: v1")
        await server.reload()
        assert await failing(server) == {}


@pytest.mark.device_server("--gdrcopy-enabled", gpus=1)
async def test_missing_device_nodes_show_in_the_gpu_node(device_server, device_kubelet):
    await device_server.remove_device_node("/dev/gdrdrv")
    problems = await failing(device_server)
    assert list(problems) == ["DeviceNodesReady"]
    assert "/dev/gdrdrv" in problems["DeviceNodesReady"]
    await device_server.add_device_node("/dev/gdrdrv")
    assert await failing(device_server) == {}


async def test_holders_that_stay_unknown_are_shown_with_the_cause(device_server, device_kubelet):
    (checkpoint := device_kubelet.socket.with_name("kubelet_internal_checkpoint")).write_text("{")
    assert await failing(device_server) == {}
    device_server.clock.advance(UNKNOWN_SECONDS)
    problems = await failing(device_server)
    assert list(problems) == ["HoldersReady"]
    assert str(checkpoint) in problems["HoldersReady"]
    checkpoint.unlink()
    assert await failing(device_server) == {}


async def test_a_config_that_cannot_be_saved_as_the_fallback(folder):
    (config := folder / "config.yaml").write_text("version: v1")
    async with FakeServer(f"--config-file={config}", gpus=1) as server, server.kubelet():
        copy = inside(server).running.config._last_good  # noqa: SLF001
        copy.unlink()
        copy.mkdir()
        assert list(await failing(server)) == ["FallbackReady"]
        copy.rmdir()
        assert await failing(server) == {}


@pytest.mark.device_server("--dra", gpus=1)
async def test_a_running_claim_whose_spec_cannot_be_renewed(device_server, device_kubelet):
    await device_kubelet.admit("job")
    uid = inside(device_server).cluster.store.get(Key("resourceclaims", "default", "job-main"))["metadata"]["uid"]
    (spec,) = Path(device_server.cdi_root).glob(f"*{uid}*")
    spec.unlink()
    spec.mkdir()
    assert list(await failing(device_server)) == ["ClaimsReady"]
    spec.rmdir()
    assert await failing(device_server) == {}


@pytest.mark.device_server("--dra", "--dra-taints", gpus=1)
async def test_taints_that_the_cluster_drops(device_server, device_kubelet):
    assert "DRADeviceTaints" in (await failing(device_server))["SettingsReady"]


def refuse(*_, **__):
    raise Forbidden("the binding says no")


async def test_an_orphan_that_its_binding_keeps(device_server, device_kubelet, gpus, monkeypatch):
    set_owner(orphan := plain_gpu("orphan"), await gpus.create(plain_gpu("owner")))
    await gpus.create(orphan)
    with monkeypatch.context() as patch:
        patch.setattr(GpuRules, "admit_delete", lambda _, gpu: gpu.metadata.name == "orphan" and refuse())
        await gpus.delete("owner")
        await device_server.settle()
        assert "the binding says no" in (await failing(device_server))["ObjectsReady"]
    await gpus.delete("orphan")
    assert await failing(device_server) == {}


async def test_a_condition_that_cannot_expire_is_tried_again_at_the_next_change(
    device_server, device_kubelet, gpus, monkeypatch
):
    await gpus.set_condition(name := device_server.gpus[0], condition("Alive", True), expires_after=5)
    with monkeypatch.context() as patch:
        patch.setattr(GpuRules, "admit_update", refuse)
        device_server.clock.advance(6)
        await device_server.settle()
        assert "cannot expire" in (await failing(device_server))["ObjectsReady"]
    await gpus.set_condition(name, condition("Other", True))
    await gpus.wait_for(name, condition="Alive", status="Unknown", timeout=10)
    assert await failing(device_server) == {}


async def test_a_part_that_has_run_out_of_file_descriptors(device_server, device_kubelet, monkeypatch):
    def exhausted(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    server = inside(device_server).running
    monkeypatch.setattr(descriptors, "_RETRY_SECONDS", 0.01)
    with monkeypatch.context() as patch:
        patch.setattr("deviceapi_server.node.provisioning.provisioner.has_every_spec", exhausted)
        server.provisioner.trigger.fire()
        await until(lambda: "descriptors" in server.problems())
    assert list(await failing(device_server)) == ["FileDescriptorsReady"]
    device_server.clock.advance(descriptors.SHORTAGE_SECONDS)
    assert await failing(device_server) == {}
