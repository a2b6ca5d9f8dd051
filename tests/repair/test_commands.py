"""`device-agent --repair` as a program, with real commands."""

import contextlib
import http.client
import re
import signal
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest
import yaml

from deviceapi.v1alpha1 import Gpu
from deviceapi_agent._commands.driver_root import DriverRoot
from deviceapi_agent._commands.reset import describe_users, processes_using, reset_command
from deviceapi_agent._commands.runner import CommandRunner
from tests.support.commands import call
from tests.support.helpers import ready, until
from tests.support.processes import ROOT, environment


@pytest.fixture
async def agent(cluster, node, processes, folder):
    await cluster.stop_agent("node-0", gracefully=False)
    common = "--node-name=node-0", "--namespace=gpus", f"--kubeconfig={cluster.kubeconfig}", f"--target={node.target}"
    paths = f"--reboot-sentinel={cluster.sentinel()}", f"--host-proc={folder}"
    return lambda *flags, **variables: processes.start(
        "device-agent", *common, *paths, "--repair", *flags, TMPDIR=str(folder), **variables
    )


async def test_a_reset_outlives_a_killed_agent_and_the_next_one_learns_how_it_went(agent, cluster, node, uuid, folder):
    (program := folder / "nvidia-smi").write_text(
        f'#!/bin/sh\ntest "$1" = --gpu-reset || exit\necho "$@" >>{folder}/calls\n'
        f"while [ -e {folder}/calls -a ! -e {folder}/go ]; do sleep 0.02; done\n"
    )
    program.chmod(0o755)
    first = agent(PATH=f"{folder}:{environment()['PATH']}")
    await node.inject_xid(uuid, 48)
    await until((folder / "calls").exists)
    first.send_signal(signal.SIGKILL)
    await first.ends()
    assert not node.driver_is_open

    second = agent("--metrics-bind-address=127.0.0.1:0", '--burn-in-command=test "$GPU_UUID" = "$CUDA_VISIBLE_DEVICES"')
    await second.logs("has started")
    port = int(second.log.partition("probes on port ")[2].split()[0])
    assert status_of(port, "/healthz") == 200  # The reset is still running.
    (folder / "go").touch()
    await second.logs("it has passed its burn-in")

    async def is_in_service():
        return ready(await cluster.gpu()).status == "True"

    await until(is_in_service)
    assert (folder / "calls").read_text() == f"--gpu-reset -i {uuid}\n"
    assert list(folder.glob("device-agent-*")) == []
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:  # noqa: ASYNC210
        metrics = answer.read().decode()
    assert 'device_api_repair_steps_total{node="node-0",step="Repaired"} 1' in metrics
    documented = (ROOT / "docs/automatic-repair.md").read_text().partition("| Step | Means |")[2].partition("\n###")[0]
    names = [*re.findall(r"^\| (`.*?) \|", documented, re.MULTILINE), re.search(r"events also have.*", documented)[0]]
    steps = set(re.findall(r"`(\w+)`", " ".join(names)))
    assert set(re.findall(r'repair_steps_total{node="node-0",step="(\w+)"}', metrics)) == steps  # Each starts at zero.
    assert 'device_api_repair_stopped{by="tripped",node="node-0"} 0' in metrics


def status_of(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


async def test_with_no_cluster_and_no_server_the_agent_is_alive_but_not_ready(cluster, processes, folder):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # It never listens, so every connection is refused.
        config = yaml.safe_load(Path(cluster.kubeconfig).read_text())
        config["clusters"][0]["cluster"]["server"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        sources = f"--kubeconfig={folder}/kubeconfig", f"--target=unix://{folder}/absent.sock"
        flags = "--node-name=node-0", "--namespace=gpus", "--repair", f"--reboot-sentinel={folder}/reboot"
        agent = processes.start("device-agent", *sources, *flags, "--metrics-bind-address=127.0.0.1:0")
        await agent.logs("has started")
        port = int(agent.log.partition("probes on port ")[2].split()[0])

        assert status_of(port, "/healthz") == 200
        assert status_of(port, "/readyz") == 503


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("printf 'GPU is\\n\\377 busy' >&2; exit 3", "ended with 3: GPU is \ufffd busy"),
        ("no-such-program", "ended with 127: sh: 1: no-such-program: not found"),
        ("sleep 100 & wait", "ran out of time, or was killed: Killed"),
        ("sleep 2 & echo 7", "ended with 0: 7"),
    ],
)
async def test_a_commands_outcome_says_how_it_ended(command, told, folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    job = (jobs := CommandRunner()).prepare()
    assert not jobs.outcome(job).has_started
    jobs.start(job, command, Gpu(), 0.2 if "100" in command else 30)
    await until(lambda: not jobs.outcome(job).is_running)
    assert CommandRunner().outcome(job).describe() == told
    jobs.forget(job)


@pytest.mark.parametrize("code", [0, 255])
@pytest.mark.parametrize(
    ("mode", "calls"), [("Enabled", ["-pm 0", "--gpu-reset", "-pm 1"]), ("Disabled", ["--gpu-reset"])]
)
def test_the_default_reset_turns_persistence_mode_off_and_puts_it_back(folder, mode, calls, code):
    (program := folder / "nvidia-smi").write_text(f"""#!/bin/sh
case "$*" in --query-gpu=persistence_mode*) echo {mode}; exit;; esac
echo "$@" | tee -a {folder}/calls
test "$1" != --gpu-reset || exit {code}
""")
    program.chmod(0o755)
    variables = {"PATH": f"{folder}:{environment()['PATH']}", "GPU_UUID": "GPU-a"}
    done = subprocess.run(["sh", "-c", reset_command(DriverRoot())], env=variables, capture_output=True, text=True)
    assert (folder / "calls").read_text().splitlines() == [f"{call} -i GPU-a" for call in calls]
    assert done.returncode == code
    assert done.stdout.splitlines()[-1] == "--gpu-reset -i GPU-a"


def test_a_real_process_that_has_the_gpu_open_is_named(folder):
    (gpu := Gpu()).status.hardware.minor_number = 917
    (folder / "dev").mkdir()
    with (folder / "dev/nvidia917").open("w") as file:
        holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    with holder:
        assert describe_users(processes_using(gpu, Path("/proc"))) == f"it is open in cat (process {holder.pid})"


@pytest.mark.parametrize(
    "flag", ["--max-attempts=0", "--drain-timeout=soon", "--reset-timeout=0", "--reset-timeout=2d"]
)
def test_a_bad_flag_is_refused_by_its_name(flag):
    done = call("device-agent", "--node-name=a", "--namespace=b", "--repair", flag)
    assert done.returncode == 2
    assert (flag.partition("=")[0] in done.stderr) is True
