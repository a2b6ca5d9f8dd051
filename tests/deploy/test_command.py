import json
import socket
import subprocess
import sys

import pytest
import yaml

from deviceapi.errors import Invalid
from deviceapi_deploy._models import read_object
from tests.deploy.helpers import POLICY, device_deploy, sample_policy, variables
from tests.support.processes import run

TEXT = POLICY.read_text(encoding="utf-8")
AS_LIST = {"apiVersion": "v1", "kind": "List", "items": [sample_policy()]}


@pytest.mark.parametrize(
    "data",
    [
        yaml.safe_dump(AS_LIST).encode(),
        json.dumps(AS_LIST, indent="\t").encode(),
        f"---\nkind: Namespace\n---\n{TEXT}---\n".encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
    ],
    ids=["yaml-list", "json-list", "several-documents", "notepad", "powershell"],
)
def test_a_policy_is_found_however_it_was_saved(tmp_path, data):
    (tmp_path / "policy").write_bytes(data)

    assert read_object(str(tmp_path / "policy"), "ClusterPolicy") == sample_policy()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no object with"),
        ("kind: Pod", "only 'Pod'"),
        ("kind: GPUCluster", "the chart takes a GPUCluster as its values"),
        ("just words", "no object"),
        (f"{TEXT}---\n{TEXT}", "2 obj"),
    ],
)
def test_a_file_must_hold_one_policy(tmp_path, text, message):
    (tmp_path / "policy").write_text(text, encoding="utf-8")

    with pytest.raises(Invalid, match=message):
        read_object(str(tmp_path / "policy"), "ClusterPolicy")


def test_render_gives_the_same_bytes_from_a_file_and_from_reordered_input():
    policy = sample_policy(devicePlugin={"imagePullSecrets": ["b", "a"]}, daemonsets={"labels": {"z": "1", "a": "2"}})
    # Another process has another hash seed, and so would order a set differently.
    done = run("device-deploy", "render", "--cluster-policy", "-", input=json.dumps(policy))
    first = done.returncode, done.stdout, done.stderr
    second = device_deploy("render", "--cluster-policy", "-", input=yaml.safe_dump(policy).encode())

    assert first == second
    assert [each["kind"] for each in yaml.safe_load_all(first[1])][-1] == "DaemonSet"


def test_of_two_equal_keys_the_last_counts_and_the_line_is_named():
    twice = TEXT.replace("spec:\n", "spec:\n  mig: {strategy: mixed}\n")
    code, output, warnings = device_deploy("render", "--cluster-policy", "-", input=twice.encode())

    assert (code, output) == device_deploy("render", "--cluster-policy", POLICY)[:2]
    assert warnings == "warning: standard input: line 36: the key 'mig' is given twice; the last one counts\n"


def test_flags_beat_the_policys_hints():
    policy = json.dumps(sample_policy(operator={"use_ocp_driver_toolkit": True}, cdi={"enabled": False})).encode()
    _, hinted, _ = device_deploy("render", "--cluster-policy", "-", input=policy)
    _, told, warnings = device_deploy(
        "render", "--cluster-policy", "-", "--no-openshift", "--runtime", "containerd", "-n", "mine", input=policy
    )

    assert "securitycontextconstraints" in hinted
    assert "runtimeClassName" not in hinted
    assert "securitycontextconstraints" not in told
    assert "runtimeClassName: nvidia" in told
    assert "namespace: mine" in told
    assert warnings == ""


def test_users_text_stays_text():
    texts = {"A": "n", "B": "1e3", "C": "0o7", "D": "x\n---\nkind: Pod", "E": "a: b # é"}
    env = [{"name": name, "value": value} for name, value in texts.items()]
    policy = json.dumps(sample_policy(devicePlugin={"env": env, "odd\x1b[2J\nkey": 1})).encode()
    _, output, warnings = device_deploy("render", "--cluster-policy", "-", "--node-selector", "a=y,b=c", input=policy)
    pod = list(yaml.safe_load_all(output))[-1]["spec"]["template"]["spec"]

    assert texts.items() <= variables(pod["containers"][0]).items()
    assert pod["nodeSelector"] == {"a": "y", "b": "c"}
    for for_kubectl in ('value: "n"', 'value: "1e3"', 'value: "0o7"', 'a: "y"'):
        assert for_kubectl in output
    assert warnings == "warning: spec.devicePlugin.odd\\x1b[2J\\nkey is ignored: there is no such field\n"


def test_transform_names_a_wrong_field_of_the_daemon_set():
    daemon_set = b"{kind: DaemonSet, spec: {selector: {}, template: {spec: {containers: [{name: a, imag: b}]}}}}"

    assert device_deploy("transform", "--cluster-policy", POLICY, "--daemonset", "-", input=daemon_set) == (
        1,
        "",
        "device-deploy: the DaemonSet's spec.template.spec.containers[0].imag: is not a known field\n",
    )


def test_apply_says_when_there_is_no_cluster(tmp_path):
    kubeconfig = tmp_path / "kubeconfig"
    code, _, message = device_deploy("apply", "--kubeconfig", kubeconfig)
    assert code == 1
    assert ("check --kubeconfig" in message) is True

    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        cluster = {"name": "c", "cluster": {"server": f"http://127.0.0.1:{not_listening.getsockname()[1]}"}}
        context = {"name": "c", "context": {"cluster": "c"}}
        kubeconfig.write_text(json.dumps({"current-context": "c", "clusters": [cluster], "contexts": [context]}))
        code, _, message = device_deploy("apply", "--kubeconfig", kubeconfig)
    assert (code, "cannot reach the cluster at" in message) == (1, True), message


def test_the_missing_extra_is_named():
    program = "import sys; sys.modules['kubernetes'] = None; from deviceapi_deploy.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)

    assert done.returncode == 1
    assert done.stderr == "device-deploy needs an extra: pip install 'node-device-api[kubernetes]'\n"
