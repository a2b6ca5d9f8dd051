import subprocess
import sys

import pytest

from deviceapi_deploy._launch import prepare
from deviceapi_server.config.load import Sources, load


def test_in_the_operators_pod_the_socket_and_state_lie_below_the_kubelets_folder():
    variables = {}
    assert not prepare(["nvidia-device-plugin"], variables).is_fake
    settings = load(Sources({}, variables)).settings

    assert settings.bind_address.parent.parent == settings.datastore.parent.parent == settings.kubelet_socket.parent
    assert settings.holders_socket.is_relative_to("/host")


def test_the_operators_findings_fill_in_what_is_unset(tmp_path):
    report, modules = tmp_path / "driver-ready", tmp_path / "modules"
    report.write_text("NVIDIA_DRIVER_ROOT=/\nDRIVER_ROOT_CTR_PATH=/host\nNVIDIA_DEV_ROOT=/\n")
    modules.write_text("nvidia_fs 262144 0 - Live 0x0\nnvidia 1 2 gdrdrv, Live 0x0\n")
    variables = {"DEVICE_API_DRIVER_REPORT": str(report), "NVIDIA_DEV_ROOT": "/mine", "MOFED_ENABLED": "false"}

    prepare(["nvidia-device-plugin"], variables, modules)
    settings = load(Sources({}, variables)).settings

    assert (settings.container_driver_root, settings.dev_root) == ("/host", "/mine")
    assert settings.bundled_auxiliaries == ["gds"]


def test_a_missing_report_is_explained(tmp_path):
    with pytest.raises(SystemExit, match="has the operator validated the driver"):
        prepare([], {"DEVICE_API_DRIVER_REPORT": str(tmp_path / "driver-ready")})


def test_variables_ask_for_pretend_gpus():
    arguments = ["nvidia-device-plugin", "--churn"]

    assert prepare(arguments, {"DEVICE_API_FAKE_GPUS": "2", "DEVICE_API_FAKE_PROFILE": "l4"}).is_fake
    assert arguments == ["nvidia-device-plugin", "--gpus=2", "--profile=l4", "--churn"]


def test_the_servers_start_does_not_wait_for_the_kubernetes_package():
    program = "import sys, deviceapi_deploy._launch; print('kubernetes' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "False\n"
