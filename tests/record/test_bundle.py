"""`device-ctl bundle`."""

import json
import tarfile

import pytest

from tests.support.commands import call_ctl
from tests.support.helpers import condition


@pytest.fixture
async def broken(device_server, device_kubelet, device_clientset):
    """A GPU that has had a fault under a job, and has been reset."""
    gpus, uuid = device_clientset.device_v1alpha1.gpus, device_server.gpus[0]
    await device_kubelet.admit("secret-pod", namespace="secret-team", device_ids=[uuid])
    await device_server.inject_xid(0, 48, message="pid=7, name=a,secret.py, DBE in FB partition 3")
    await device_server.set_vitals(0, remap_pending=True, uncorrectable_ecc_errors=2)
    await device_server.run_for(40)
    await gpus.record_event(uuid, reason="Evicted", message="secret-team/secret-pod")
    await gpus.set_condition(uuid, condition("OperatorReady", False, reason="Bysecret", message="for secret-person"))
    await device_kubelet.end("secret-pod", namespace="secret-team")
    async with gpus.released(uuid, timeout=60) as release:
        await device_server.reset_gpu(0)
        release.report_reset()
    await device_server.settle()
    return await gpus.get(uuid)


@pytest.fixture
def bundle(device_server, tmp_path):
    async def bundle(name, *flags):
        (path := tmp_path / "bundle.tar.gz").unlink(missing_ok=True)
        done = await call_ctl("--target", device_server.target, "bundle", name, "-o", path, *flags)
        assert done.returncode == 0, done.stderr
        with tarfile.open(path) as archive:
            return {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}

    return bundle


async def test_it_has_the_evidence_that_a_reset_erases_and_no_name_unless_asked(broken, bundle):
    files = await bundle("0")
    facts = json.loads(files["gpu.json"])
    assert (facts["vitalsAtFault"]["remapPending"], facts["vitals"]["remapPending"]) == (True, False)
    for text in (broken.status.hardware.serial, broken.status.hardware.vbios_version, "DBE in FB partition 3"):
        assert text in files["README.txt"]
    assert "secret" not in "".join(files.values())
    assert "secret-team/secret-pod" in (await bundle("0", "--with-names"))["events.json"]


async def test_a_removed_gpu_is_found_by_its_serial(broken, bundle, device_server, device_clientset):
    api = device_clientset.device_v1alpha1
    await device_server.unplug_gpu(0)
    await device_server.run_for(10)
    await api.gpus.clear_fault(broken.key)
    await device_server.settle()
    files = await bundle(broken.status.hardware.serial)
    assert "until it was removed" in files["README.txt"]
    assert json.loads(files["gpu.json"])["vitalsAtFault"]["remapPending"]


async def test_it_overwrites_no_file(device_server, tmp_path):
    (path := tmp_path / "earlier").write_text("evidence")
    done = await call_ctl("--target", device_server.target, "bundle", "0", "-o", path)
    assert (done.returncode, "File exists" in done.stderr, path.read_text()) == (1, True, "evidence")
