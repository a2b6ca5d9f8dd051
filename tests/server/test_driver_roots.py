"""Finding the driver in the host's files, as a container must that NVIDIA's runtime has not filled."""

import subprocess
import sys
from pathlib import Path

import pytest

from deviceapi.internal.driver_roots import find_driver_root, find_nvml
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.host import HostFiles, driver_root

NVML = "usr/lib64/libnvidia-ml.so.1"
DRIVER_CONTAINER = "/run/nvidia/driver"
GKE = "/home/kubernetes/bin/nvidia"


def write(host, path, text=""):
    file = host / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


@pytest.mark.parametrize(
    ("installed", "found"),
    [([], "/"), (["/", DRIVER_CONTAINER], "/"), ([DRIVER_CONTAINER], DRIVER_CONTAINER), ([GKE], GKE)],
)
def test_the_first_usual_root_that_has_nvml_is_taken(tmp_path, installed, found):
    for root in installed:
        write(tmp_path, f"{root}/{NVML}")

    assert find_driver_root(tmp_path, "/") == found


def test_the_operators_report_beats_a_library_left_on_the_host(tmp_path):
    write(tmp_path, NVML)
    write(tmp_path, f"/opt/driver/{NVML}")
    write(tmp_path, "/run/nvidia/validations/driver-ready", "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/opt/driver\n")

    assert find_driver_root(tmp_path, "/") == "/opt/driver"


def test_a_configured_root_is_kept_while_it_is_empty(tmp_path):
    write(tmp_path, NVML)

    assert find_driver_root(tmp_path, DRIVER_CONTAINER) == DRIVER_CONTAINER


def test_a_library_in_a_distributions_own_folder_is_found_through_the_loaders_cache(tmp_path):
    write(tmp_path, f"{DRIVER_CONTAINER}/usr/lib/nvidia/tesla/libnvidia-ml.so.1")
    write(tmp_path, f"{DRIVER_CONTAINER}/etc/ld.so.cache", "\0libc.so.6\0/usr/lib/nvidia/tesla/libnvidia-ml.so.1\0")

    assert find_driver_root(tmp_path, "/") == DRIVER_CONTAINER


def test_a_root_that_is_an_absolute_link_is_followed_within_the_host(tmp_path):
    write(tmp_path, f"/opt/570/{NVML}")
    (tmp_path / "current").symlink_to("/opt/570")

    assert driver_root(Settings(host_root=str(tmp_path), driver_root="/current")).mounted_at == tmp_path / "opt/570"


@pytest.mark.parametrize(("root", "dev_root"), [("", ""), (DRIVER_CONTAINER, DRIVER_CONTAINER), (GKE, "")])
def test_without_the_runtime_a_node_that_comes_later_is_seen_on_the_host(tmp_path, monkeypatch, root, dev_root):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "void")
    write(tmp_path, f"{root}/{NVML}")
    write(tmp_path, f"{dev_root}/dev/nvidiactl")
    files = HostFiles(Settings(host_root=str(tmp_path)))
    before = files.fingerprint()
    channel = "/dev/nvidia-caps-imex-channels/channel0"
    assert not files.has_own_node(channel)

    write(tmp_path, dev_root + channel)

    assert files.fingerprint() != before
    assert files.has_own_node(channel)
    assert files.device_spec_path(channel) == dev_root + channel


def run_driver_program(host, name):
    program = f"from deviceapi_deploy._driver_program import run; run({name!r})"
    variables = {"DEVICE_API_HOST_ROOT": str(host)}
    return subprocess.run([sys.executable, "-c", program, "-L"], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["nvidia-smi", "nvidia-cuda-mps-control"])
def test_the_image_runs_the_drivers_program_with_its_nvml(tmp_path, name):
    library = write(tmp_path, f"{GKE}/lib64/libnvidia-ml.so.1")
    write(tmp_path, f"{GKE}/bin/{name}", '#!/bin/sh\necho "$1 $LD_PRELOAD"\n').chmod(0o755)

    assert (Path(__file__).parents[2] / "deploy/image/driver-programs" / name).is_file()
    assert run_driver_program(tmp_path, name).stdout == f"-L {library}\n"


def test_a_program_that_the_driver_lacks_is_named(tmp_path):
    done = run_driver_program(tmp_path, "nvidia-smi")

    assert done.returncode == 127
    assert done.stderr.startswith("nvidia-smi: not found")


def test_nvml_is_found_in_a_plain_library_folder_unless_a_64_bit_one_has_it(tmp_path):
    plain, wide = (tmp_path / folder / "libnvidia-ml.so.1" for folder in ("usr/lib", "usr/lib64"))
    plain.parent.mkdir(parents=True)
    plain.touch()
    assert find_nvml(tmp_path) == plain
    wide.parent.mkdir()
    wide.touch()
    assert find_nvml(tmp_path) == wide
