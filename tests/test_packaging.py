"""The built wheel, installed outside the checkout as a user would."""

import re
import shutil
import subprocess
import tarfile
import tomllib
import zipfile

import pytest

from deviceapi_client import Clientset
from tests.support.gpu_machine import GpuMachine, build_libraries
from tests.support.installs import build_wheel, install, pip
from tests.support.nvml import StubNode, build_stub
from tests.support.processes import BIN, ROOT, refusal, run

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(README_SAMPLE,) = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def plain(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("plain"), "--constraint", ROOT / "constraints.txt", wheel)


async def test_a_plain_install_runs_the_server_and_the_readmes_controller(plain, processes, monkeypatch):
    monkeypatch.setattr("tests.support.processes.BIN", plain)
    node = StubNode(processes, build_stub(processes.folder))
    node.install()
    await node.serve()
    processes.start("python", "-I", "-c", README_SAMPLE)
    node.say(*["xid 2 31"] * 3)
    async with Clientset(processes.target) as clientset:
        await clientset.device_v1alpha1.gpus.wait_for(
            node.uuids[2], condition="MemoryReady", status="False", timeout=60
        )


async def test_a_plain_install_runs_the_fake_and_device_ctl(plain, processes, monkeypatch):
    monkeypatch.setattr("tests.support.processes.BIN", plain)
    await processes.fake("--gpus=3")
    listing = processes.start("device-ctl", "get", "gpus", "-o", "name")
    assert await listing.ends() == 0
    assert listing.log.count("gpu/GPU-") == 3


def test_device_check_runs_from_a_folder_of_wheels_under_40_mib(wheel, processes, tmp_path):
    wheels = tmp_path / "wheels"
    pip("download", "--only-binary=:all:", "--constraint", ROOT / "constraints.txt", "--dest", wheels, wheel)
    assert sum(each.stat().st_size for each in wheels.iterdir()) < 40 * 2**20
    programs = install(tmp_path / "venv", "--no-index", "--find-links", wheels, "node-device-api")
    machine = GpuMachine(processes, build_libraries(tmp_path))
    done = run(programs / "device-check", *machine.flags, **machine.variables)
    assert done.returncode == 0, done.stdout


def test_the_wheel_and_the_sdist_hold_the_charts_definitions_and_rights(wheel, tmp_path):
    builder = install(tmp_path / "venv", "hatchling")
    subprocess.run([builder / "hatchling", "build", "-t", "sdist", "-d", tmp_path], cwd=ROOT, check=True)
    (sdist,) = tmp_path.glob("*.tar.gz")
    expected = {path.name: path.read_bytes() for path in (ROOT / "deploy/chart/fleet").iterdir()}

    for built in (wheel, build_wheel(sdist, tmp_path)):
        with zipfile.ZipFile(built) as archive:
            assert {name: archive.read(f"deviceapi_deploy/fleet/{name}") for name in expected} == expected
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("/deploy/chart/fleet/definitions.yaml") for name in archive.getnames())


def test_a_command_that_lacks_its_extra_names_it(plain, tmp_path):
    assert "node-device-api[codegen]" in refusal(run(plain / "device-codegen", "a.proto", "--out", "a"))
    assert "node-device-api[kubernetes]" in refusal(run(plain / "device-agent"))
    assert "node-device-api[kubernetes]" in refusal(run(plain / "device-ctl", "--cluster", "get", "gpus"))
    assert "node-device-api[kubernetes]" in refusal(
        run(plain / "device-deploy", "render", "--cluster-policy", tmp_path / "p")
    )


@pytest.mark.skipif(not (BIN / "mypy").exists(), reason="needs the lint extra")
def test_a_users_code_is_typed_down_to_nested_fields(plain, tmp_path):
    probes = [
        "from deviceapi.v1alpha1 import Gpu",
        "from deviceapi_fake import FakeServer",
        "reveal_type(Gpu().status.hardware.links[0].nvlinks)",
        "reveal_type(FakeServer().gpus)",
    ]
    (tmp_path / "mine.py").write_text("\n".join([README_SAMPLE, *probes]))
    done = run("mypy", "--strict", "--python-executable", plain / "python", "mine.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert re.findall(r'Revealed type is "(.*)"', done.stdout.replace("builtins.", "")) == ["int", "list[str]"]


def test_the_lowest_versions_allowed_pass_the_tests_of_each_part(wheel, tmp_path):
    extras = PROJECT["optional-dependencies"]
    floors = [
        re.sub("[>~]=", "==", each) for each in (*PROJECT["dependencies"], *extras["codegen"], *extras["kubernetes"])
    ]
    programs = install(tmp_path / "venv", f"{wheel}[test]", *floors)
    for name in ("tests", "examples", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    parts = ["api", "codegen", "client/test_contract.py", "client/test_transport.py", "login/test_kubeconfigs.py"]
    parts += [f"server/test_{name}.py" for name in ("cdi", "config", "labels", "nvidia_clients", "nvml", "process")]
    subprocess.run(
        [programs / "pytest", "-q", "-n2", "--tb=short", *(f"tests/{part}" for part in parts)], cwd=tmp_path, check=True
    )
