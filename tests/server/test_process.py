"""The server as an operator meets it: its sockets, signals, refusals, logs, metrics and probes."""

import asyncio
import json
import os
import re
import signal
import stat
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deviceapi_client import Clientset
from deviceapi_fake import FakeKubelet, FakeServer
from tests.support.helpers import condition, inside, until
from tests.support.processes import refusal, run, run_async


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


async def test_a_socket_has_its_mode_and_group_before_anyone_can_reach_it(folder, monkeypatch):
    group, placed, replace = 4242 if os.geteuid() == 0 else os.getgid(), {}, Path.replace

    def record(source, target):
        placed[target.name] = (mode(source.parent), mode(source), source.stat().st_gid, target.exists())
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", record)
    async with FakeServer(f"--socket-group={group}", f"--read-only-bind-address={folder}/ro.sock"):
        assert placed == {"api.sock": (0o700, 0o660, group, False), "ro.sock": (0o700, 0o666, os.getgid(), False)}


async def test_a_socket_path_may_be_as_long_as_the_kernel_allows(folder):
    path = folder / ("d" * (107 - len(f"{folder}//s"))) / "s"
    async with FakeServer(f"--bind-address={path}", gpus=1) as server, server.clientset() as clientset:
        assert len((await clientset.device_v1alpha1.gpus.list()).items) == 1


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        (
            "--bind-address=unix:///proc/no/api.sock",
            "cannot create the socket /proc/no/api.sock: .*choose another path with --bind-address",
        ),
        (f"--bind-address=unix:///{'x' * 120}", "too long: 121 bytes.*choose a shorter one"),
        ("--bind-address=unix://{}/file", "is not a socket; move it away"),
        ("--datastore-endpoint=sqlite://{}/file/state.db", "cannot use the database .*--datastore-endpoint"),
        ("--kind=no_such_package", "No module named 'no_such_package'; name a package that device-codegen wrote"),
        ("--gpus=1000", "the limit of 64"),
        ("--profile=h200", "neither a file nor one of h100"),
    ],
)
def test_a_start_that_cannot_work_is_one_message(processes, flag, cause):
    (processes.folder / "file").write_text("precious")
    assert re.search(cause, refusal(run("device-fake-server", *processes.flags, flag.format(processes.folder))))
    assert (processes.folder / "file").read_text() == "precious"


async def test_a_second_server_is_refused_the_socket_and_the_database_and_a_stale_socket_is_replaced(processes):
    first = await processes.fake("--gpus=2")
    assert "another server is already using" in refusal(await run_async("device-fake-server", *processes.flags))
    elsewhere = f"--bind-address={processes.folder}/other.sock"
    assert "state.db: another server is already using it" in refusal(
        await run_async("device-fake-server", *processes.flags, elsewhere)
    )
    async with Clientset(processes.target) as clientset:
        assert len((await clientset.device_v1alpha1.gpus.list()).items) == 2
        first.kill()
        await first.ends()
        assert processes.socket.is_socket()
        await processes.fake("--gpus=3")
    async with Clientset(processes.target) as clientset:
        assert len((await clientset.device_v1alpha1.gpus.list()).items) == 3


async def test_sigterm_ends_it_cleanly_with_watchers_and_a_kubelet_attached(processes):
    server = await processes.fake()
    async with (
        FakeKubelet(processes.kubelet_socket) as kubelet,
        Clientset(processes.target) as clientset,
        clientset.device_v1alpha1.gpus.watch(),
    ):
        await kubelet.wait_for_allocatable(8)
        server.terminate()
        assert await server.ends() == 0
    assert [path for path in processes.folder.rglob("*") if path.is_socket()] == []
    assert server.log.endswith("Stopping\n")


async def test_sighup_reloads_and_an_invalid_file_keeps_the_running_configuration(processes):
    (config := processes.folder / "config.yaml").write_text("version: v1")
    server = await processes.fake("--gpus=2", CONFIG_FILE=str(config))
    async with FakeKubelet(processes.kubelet_socket) as kubelet:
        config.write_text("sharing: {timeSlicing: {resources: [{name: gpu, replicas: 3}]}}")
        server.send_signal(signal.SIGHUP)
        await kubelet.wait_for_allocatable(6)
        config.write_text("sharing: [")
        server.send_signal(signal.SIGHUP)
        await server.logs("the running one stays")
        await kubelet.wait_for_allocatable(6)


@pytest.mark.parametrize("format", ["text", "json"])
async def test_a_health_change_is_one_line_whatever_a_client_wrote(processes, format):
    server = await processes.fake("--gpus=1", "--kubelet-socket=", f"--log-format={format}")
    async with Clientset(processes.target) as clientset:
        gpus = clientset.device_v1alpha1.gpus
        (gpu,) = (await gpus.list()).items
        await gpus.set_condition(gpu.key, condition("AReady", False, reason="Hot", message="%s\nFORGED \x1b[2J"))
    await server.logs("FORGED")
    (line,) = [line for line in server.log.splitlines() if "FORGED" in line]
    if format == "json":
        entry = json.loads(line)
        assert entry["level"] == "warning"
        assert entry["gpu"] == gpu.metadata.name
        assert entry["ready"] == "False"
        assert entry["reason"] == "Hot"
    else:
        assert line.endswith(r"is out of service: AReady: %s\nFORGED \x1b[2J")


async def test_metrics_and_probes_tell_the_nodes_state(caplog):
    caplog.set_level("INFO")

    def fetch(path):
        port = re.search(r"on port (\d+)", caplog.text)[1]
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}{path}"
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    async def failing(path):
        status, body = await asyncio.to_thread(fetch, path)
        return status, re.findall(r"\[-](\w+)", body)

    async with FakeServer("--metrics-bind-address=127.0.0.1:0", gpus=2) as server, server.clientset() as clientset:
        gpus, (uuid, other) = clientset.device_v1alpha1.gpus, server.gpus
        assert await failing("/readyz") == (503, ["kubelet"])
        assert (await failing("/healthz"))[0] == 200
        async with server.kubelet() as kubelet, gpus.watch():
            assert await failing("/readyz") == (200, [])
            await kubelet.admit("pod", device_ids=[uuid])
            await gpus.set_condition(other, condition("Odd", True, reason='"}\n\x1b'))
            with server.full_disk():
                await server.inject_xid(uuid, 79)
                await server.hang_driver()
                assert await failing("/readyz") == (503, ["store", "driver"])
                families = text_string_to_metric_families((await asyncio.to_thread(fetch, "/metrics"))[1])
            await server.resume_driver()
            await until(lambda: not any(inside(server).running.problems().values()))
    samples = [
        (sample.name.removeprefix("device_api_"), sample.labels, sample.value)
        for family in families
        for sample in family.samples
    ]
    gpu = {"node": "fake-node", "uuid": uuid}
    for expected in (
        ("gpu_condition", gpu | {"type": "Ready", "status": "False", "reason": "XidError"}, 1),
        ("gpu_condition", gpu | {"uuid": other, "type": "Odd", "status": "True", "reason": '"}\n\\x1b'}, 1),
        ("gpu_xids_total", gpu | {"xid": "79"}, 1),
        ("gpu_holder", gpu | {"pod_namespace": "", "pod_name": "", "container_name": ""}, 1),
        ("allocations_total", {"resource": "nvidia.com/gpu", "code": "OK"}, 1),
        ("calls_total", {"kind": "Gpu", "verb": "set_condition", "code": "OK"}, 1),
        ("watchers", {"socket": "main"}, 1),
    ):
        assert expected in samples
    assert any(name == "commit_seconds_count" and value > 0 for name, _, value in samples)
