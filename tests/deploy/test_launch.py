import subprocess
import sys

import pytest

from deviceapi_deploy._launch import prepare
from deviceapi_server.config.load import Sources, load


def test_in_the_operators_pod_it_makes_do_with_the_kubelets_folder_and_the_hosts_root(tmp_path):
    (tmp_path / "host/etc").mkdir(parents=True)
    (tmp_path / "host/etc/hostname").write_text("# Set at boot\ngpu-7\n")
    variables = {}
    assert not prepare(["nvidia-device-plugin"], variables, tmp_path).is_fake
    settings = load(Sources({}, variables)).settings

    assert settings.bind_address.parent.parent == settings.datastore.parent.parent == settings.kubelet_socket.parent
    assert settings.holders_socket.is_relative_to("/host")
    assert settings.node == "gpu-7"
    assert settings.own_plugin_sockets


def test_the_operators_findings_fill_in_what_is_unset(tmp_path):
    report, modules = tmp_path / "driver-ready", tmp_path / "proc/modules"
    modules.parent.mkdir()
    report.write_text("NVIDIA_DRIVER_ROOT=/\nDRIVER_ROOT_CTR_PATH=/host\nNVIDIA_DEV_ROOT=/\n")
    modules.write_text("nvidia_fs 262144 0 - Live 0x0\nnvidia 1 2 gdrdrv, Live 0x0\n")
    variables = {"DEVICE_API_DRIVER_REPORT": str(report), "NVIDIA_DEV_ROOT": "/mine", "MOFED_ENABLED": "false"}

    prepare(["nvidia-device-plugin"], variables, tmp_path)
    settings = load(Sources({}, variables)).settings

    assert settings.container_driver_root == "/host"
    assert settings.dev_root == "/mine"
    assert settings.bundled_auxiliaries == ["gds"]


def test_a_missing_report_is_explained(tmp_path):
    with pytest.raises(SystemExit, match="has the operator validated the driver"):
        prepare([], {"DEVICE_API_DRIVER_REPORT": str(tmp_path / "driver-ready")}, tmp_path)


def test_variables_ask_for_pretend_gpus(tmp_path):
    arguments = ["nvidia-device-plugin", "--churn"]

    assert prepare(arguments, {"DEVICE_API_FAKE_GPUS": "2", "DEVICE_API_FAKE_PROFILE": "l4"}, tmp_path).is_fake
    assert arguments == ["nvidia-device-plugin", "--gpus=2", "--profile=l4", "--churn"]


def test_the_servers_start_does_not_wait_for_the_kubernetes_package():
    program = "import sys, deviceapi_deploy._launch; print('kubernetes' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "False\n"
