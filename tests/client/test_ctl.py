import asyncio
import functools
import io
import json
import pty
import subprocess
from datetime import timedelta

import pytest
import yaml

from tests.support.commands import call_ctl
from tests.support.helpers import condition, plain_gpu, ready, until
from tests.support.processes import BIN, environment, refusal, run_async

pytestmark = pytest.mark.device_server(gpus=2)


@pytest.fixture
def ctl(device_server):
    async def ctl(*arguments, code=0, as_process=False, **options):
        start = functools.partial(run_async, "device-ctl") if as_process else call_ctl
        done = await start(*arguments, NVIDIA_DEVICE_API_TARGET=device_server.target, **options)
        assert done.returncode == code, done.stderr
        return done

    return ctl


async def test_one_get_tells_which_gpu_is_bad_why_since_when_who_is_on_it_and_what_to_do(
    ctl, device_server, device_kubelet
):
    good, bad = device_server.gpus
    await device_kubelet.admit("trainer", namespace="ml", device_ids=[bad])
    device_server.clock.set(device_server.clock.now() - timedelta(minutes=5, seconds=10))
    await device_server.inject_xid(bad, 79)
    header, first, second = [line.split(maxsplit=6) for line in (await ctl("get", "gpus")).stdout.splitlines()]
    assert header == ["INDEX", "NAME", "READY", "SINCE", "HOLDERS", "ACTION", "REASON"]
    assert first[:3] + first[4:] == ["0", good, "True", "-", "-", "-"]
    assert second == ["1", bad, "False", "5m", "ml/trainer", "RESTART_BM", "Xid 79: the GPU has fallen off the bus"]
    described = (await ctl("describe", "gpu", "1")).stdout
    assert all(words in described for words in ("drain the node and reboot it", "trainer", "XidError", "NVIDIA H100"))


async def test_output_formats_and_selectors(ctl, device_server, gpus):
    await gpus.patch(name := device_server.gpus[1], {"metadata": {"labels": {"pool": "a"}}})
    assert (await ctl("get", "gpus", "-A", "-l", "pool=a", "-o", "name")).stdout == f"gpu/{name}\n"
    one = json.loads((await ctl("get", f"gpu/{name[:9]}", "-o", "json")).stdout)
    assert yaml.safe_load((await ctl("get", "gpus", "-o", "yaml")).stdout)["items"][1] == one
    assert "<unknown>" in (await ctl("get", "gpus", "-o", "wide")).stdout, "with no kubelet, a GPU must not look idle"
    assert (await ctl("topology")).stdout.splitlines()[1].split() == ["GPU0", "X", "NV18", "0"]


async def test_cordon_uncordon_and_clear(ctl, device_server, gpus):
    await device_server.inject_xid(name := device_server.gpus[0], 48)
    await ctl("cordon", "0", "--reason", "fan\n\x1b[2Jnoise")
    assert (
        await ctl("clear", "0")
    ).stdout == f"gpu/{name} cleared, but is still out of service: OperatorReady: fan\\n\\x1b[2Jnoise\n"
    assert "\x1b" not in (await ctl("get", "gpus")).stdout
    await ctl("uncordon", name)
    assert ready(await gpus.get(name)).status == "True"


async def test_colour_appears_on_a_terminal(device_server):
    ours, theirs = pty.openpty()
    with io.FileIO(ours) as screen, io.FileIO(theirs, "w") as terminal:
        command = [BIN / "device-ctl", "--target", device_server.target, "get", "gpus"]
        await asyncio.to_thread(subprocess.run, command, stdout=terminal, env=environment(), check=True)
        assert b"\x1b[32mTrue" in screen.read(4096)


async def test_exit_codes_suit_scripts(ctl, device_server):
    await device_server.lose_gpu(1)
    for arguments, code, message in (
        (("get", "pods"), 1, "there is no kind 'pods'"),
        (("get", "gpu", "7"), 3, "there is no GPU '7'"),
        (("wait", "gpu", "1", "--for=condition=Ready", "--timeout=10ms"), 4, "did not meet condition=Ready"),
        (("--target=/no/such.sock", "get", "gpus"), 5, "start device-apiserver"),
        (("clear", "1"), 7, "still faulty"),
        (("delete", "gpu", device_server.gpus[0]), 7, "cannot be deleted"),
    ):
        assert message in refusal(await ctl(*arguments, code=code))
    await ctl("wait", "gpu", "0", "--for=never", code=2)


async def test_wait_and_watch_follow_changes(device_server, gpus, processes):
    await gpus.create(plain_gpu("mine"))
    target = f"--target={device_server.target}"
    watching = processes.start("device-ctl", target, "get", "gpus", "-w")
    waiting = processes.start("device-ctl", target, "wait", "gpu/0", "--for=condition=ready=false")
    await watching.logs("mine")
    await gpus.set_condition(device_server.gpus[0], condition("AReady", False, message="too hot"))
    await gpus.delete("mine")
    await watching.logs("<gone>")
    assert await waiting.ends() == 0
    assert ("AReady: too hot" in watching.log) is True


MANIFESTS = """\
apiVersion: device.nvidia.com/v1alpha1
kind: Gpu
metadata: {name: a, labels: {pool: x}}
spec: {uuid: one}
---
kind: List
items: [{kind: Gpu, metadata: {name: b}}]
"""


async def test_apply_and_delete(ctl, gpus, tmp_path):
    (path := tmp_path / "gpus.yaml").write_text(MANIFESTS + "---\nkind: Gpu\nmetadata: {nmae: c}")
    assert "object 3" in refusal(await ctl("apply", "-f", path, code=1))
    assert len((await gpus.list()).items) == 2
    assert (await ctl("apply", "-f", "-", input=MANIFESTS)).stdout == "gpu/a created\ngpu/b created\n"
    await gpus.patch("a", {"metadata": {"labels": {"other": "kept"}}})
    path.write_text(MANIFESTS.replace("one", "two"))
    assert (await ctl("apply", "-f", path)).stdout == "gpu/a configured\ngpu/b unchanged\n"
    assert (await gpus.get("a")).metadata.labels == {"pool": "x", "other": "kept"}
    for spec, uuid in (("", "two"), ('spec: {uuid: ""}', "")):
        await ctl("apply", "-f", "-", input=f"kind: Gpu\nmetadata: {{name: a}}\n{spec}")
        assert (await gpus.get("a")).spec.uuid == uuid
    assert (await ctl("delete", "-f", path)).stdout == "gpu/a deleted\ngpu/b deleted\n"


async def test_release_cures_no_xid_that_comes_while_its_command_runs(ctl, device_server, device_kubelet, gpus, folder):
    name = device_server.gpus[0]
    await device_server.inject_xid(0, 119)
    script = f"touch {folder}/reset; until [ -e {folder}/failed ]; do sleep 0.01; done"
    releasing = asyncio.create_task(ctl("release", "0", "--", "sh", "-c", script, code=7, as_process=True))
    await until((folder / "reset").exists)
    await device_server.inject_xid(0, 62)
    (folder / "failed").touch()
    assert "perhaps after the reset" in (await releasing).stderr
    assert [fault.xid for fault in (await gpus.get(name)).status.faults] == [62]


async def test_release_runs_a_command_and_only_its_success_counts_as_a_reset(ctl, device_server, device_kubelet, gpus):
    await device_server.inject_xid(name := device_server.gpus[0], 48)
    failed = await ctl("release", "0", "--", "sh", "-c", "exit 42", code=42)
    assert "exit code 42, so it does not count as a reset" in failed.stderr
    assert "cannot run" in refusal(await ctl("release", "0", "--", "/no/such", code=1))
    assert ready(await gpus.get(name)).reason == "XidError"
    done = await ctl(
        "release", "0", "--", "sh", "-c", f'{BIN}/device-ctl get gpu "$GPU_UUID" 1 --no-headers', as_process=True
    )
    assert "the driver is released" in done.stdout
    assert ready(await gpus.get(name)).status == "True"


@pytest.mark.device_server("--gdrcopy-enabled", "--device-list-strategy=cdi-cri", gpus=2)
async def test_doctor_gives_the_remedy_for_each_failure(ctl, device_server):
    async with device_server.kubelet():
        assert {line.split()[0] for line in (await ctl("doctor")).stdout.splitlines()} == {"ok"}
    await device_server.remove_device_node("/dev/gdrdrv")
    await device_server.remove_device_node("/dev/nvidiactl")
    await device_server.hang_driver()
    rows = [line.split(maxsplit=2) for line in (await ctl("doctor", code=1)).stdout.splitlines()]
    failures = {name: remedy for verdict, name, remedy in rows if verdict == "FAIL"}
    remedies = {
        "driver": "kernel's log",
        "cdi": "nvidia-smi",
        "kubelet": "--kubelet-socket",
        "gdrcopy": "load the gdrdrv",
        "device-nodes": "load the gdrdrv",
    }
    assert {name: remedies[name] in text for name, text in failures.items()} == dict.fromkeys(remedies, True)
    await device_server.stop()
    assert "start device-apiserver" in (await ctl("doctor", code=1)).stdout


@pytest.mark.device_server(gpus=5)
async def test_clear_all_clears_what_it_can_and_says_what_it_cannot(ctl, device_server, gpus):
    assert (await ctl("clear", "--all")).stdout == "There is nothing to clear.\n"
    broken, cured, missing, cordoned, _ = device_server.gpus
    await device_server.require_reset(broken)
    await device_server.inject_xid(cured, 48)
    await device_server.unplug_gpu(missing)
    await ctl("cordon", cordoned)
    done = await ctl("clear", "--all", code=7)
    assert done.stdout == f"gpu/{cured} cleared\n"
    assert f"warning: gpu/{cured} needed COMPONENT_RESET, which clear does not do" in done.stderr
    assert done.stderr.count("warning:") == 1
    assert f"{broken} is still faulty" in done.stderr
    assert f"{missing} is missing" in done.stderr
    assert len((await gpus.list()).items) == 5
    assert (
        await ctl("clear", "--all", "--condition=OperatorReady")
    ).stdout == f"gpu/{cordoned} cleared of OperatorReady\n"
    await ctl("clear", code=2)
    await ctl("clear", "0", "--all", code=2)


async def test_an_action_that_a_client_has_left_behind_can_be_cleared(ctl, device_server, gpus):
    gpu = await gpus.get(device_server.gpus[0])
    gpu.status.recommended_action = "COMPONENT_RESET"
    await gpus.update_status(gpu)
    assert f"clear {gpu.spec.uuid} --action" in (await ctl("describe", "gpu", "0")).stdout
    assert "cleared of a client's COMPONENT_RESET" in (await ctl("clear", "0", "--action")).stdout
    assert (await gpus.get(gpu.key)).status.recommended_action == ""

    await device_server.inject_xid(0, 79)
    assert "had no client's action" in (await ctl("clear", "0", "--action")).stdout
    assert (await gpus.get(gpu.key)).status.recommended_action == "RESTART_BM"


@pytest.mark.device_server("--mig-strategy=single", gpus=2)
async def test_doctor_does_not_count_a_gpu_that_is_not_offered(ctl, device_server, device_kubelet):
    await device_server.set_mig_devices(1, ["7g.80gb"])
    rows = [line.split(maxsplit=2) for line in (await ctl("doctor", code=1)).stdout.splitlines()]
    findings = {name: (verdict, text) for verdict, name, text in rows}
    assert findings["gpus"] == ("warn", "all 2 are in service, but the kubelet can give pods only 1")
    assert findings["offers"][1].startswith("in service, but not offered: GPU 1 (--mig-strategy single needs")
    assert findings["count"] == ("ok", "2 are served, NVML lists 2, and the PCI bus has 2")
    assert (await ctl("get", "gpunodes", "--no-headers")).stdout.split() == [
        *("fake-node", "True", "healthy", "2", "1", "nvidia.com/gpu=1/2", "OffersReady")
    ]


async def test_the_shell_completes_gpu_names(ctl, device_server):
    assert "_DEVICE_CTL_COMPLETE" in (await ctl("completion", "zsh")).stdout
    done = await ctl(_DEVICE_CTL_COMPLETE="bash_complete", COMP_WORDS="device-ctl cordon GPU-", COMP_CWORD="2")
    assert sorted(done.stdout.split()) == sorted(f"plain,{name}" for name in device_server.gpus)


async def test_yaml_quotes_the_texts_that_kubectl_would_read_as_something_else(ctl, gpus):
    texts = ["1e34", "089", "y", "N", "0o7", "0X1F", "+.5", "1_0e3", "2026-1-2", "2026-1-2T3:4:5Z"]
    gpu = plain_gpu("lab", y="plain")
    gpu.metadata.annotations = {f"k{index}": text for index, text in enumerate(texts)}
    await gpus.create(gpu)
    printed = (await ctl("get", "gpu", "lab", "-o", "yaml")).stdout
    bare = {token.value for token in yaml.scan(printed) if isinstance(token, yaml.ScalarToken) and token.plain}
    assert bare.isdisjoint(texts)
    assert "plain" in bare
    assert yaml.safe_load(printed)["metadata"]["annotations"] == gpu.metadata.annotations


async def test_a_named_cordon_is_a_hold_of_its_own_and_a_plain_one_says_what_it_replaces(ctl, device_server, gpus):
    await ctl("cordon", "0", "--reason", "fan", USER="ops")
    await ctl("cordon", "0", "--as", "ml-team", "--reason", "slow")
    assert "this replaces the reason 'fan'" in (await ctl("cordon", "0", "--reason", "pump", USER="ops")).stdout
    last = (await gpus.events(device_server.gpus[0]))[-1]
    assert last.writer == "device-ctl (ops)"
    assert last.message == "OperatorReady is False: pump"
    assert "still out of service: ml-team.OperatorReady: slow" in (await ctl("uncordon", "0")).stdout
    assert "had no such hold" in (await ctl("uncordon", "0", "--as", "ml")).stdout
    await ctl("uncordon", "0", "--as", "ml-team")
    assert ready(await gpus.get(device_server.gpus[0])).status == "True"


async def test_events_and_describe_tell_the_history_and_top_the_readings(ctl, device_server, gpus):
    await device_server.inject_xid(1, 48)
    await gpus.record_event(device_server.gpus[0], reason="Noted", message="a\n\x1b[2Jb")
    rows = [line.split() for line in (await ctl("events", "--no-headers", "--since=7d")).stdout.splitlines()]
    assert [row[3] for row in rows] == ["XidError", "Noted"]
    assert rows[1][-1] == "a\\n\\x1b[2Jb"
    assert [each["xid"] for each in json.loads((await ctl("events", "1", "-o", "json")).stdout)["items"]] == [48]
    assert "the kernel says: NVRM: Xid" in (await ctl("describe", "gpu", "1")).stdout.partition("Events")[2]
    await ctl("events", "GPU-nothing", code=3)

    await device_server.set_vitals(1, temperature_celsius=91, power_watts=None)
    assert (await ctl("top", "1", "--no-headers")).stdout.split()[2:5] == ["91C", "-", "700W"]


async def test_delete_takes_off_only_the_finalizers_that_are_named(ctl, gpus):
    await gpus.create(plain_gpu("a"))
    for name in ("example.com/one", "example.com/two"):
        await gpus.add_finalizer("a", name)
    await ctl("delete", "gpu/a", "--remove-finalizer=example.com/one", "--no-wait")
    assert (await gpus.get("a")).metadata.finalizers == ["example.com/two"]
    assert (await ctl("delete", "gpu/a", "--remove-finalizer=example.com/two")).stdout == "gpu/a deleted\n"


async def test_delete_waits_for_finalizers_and_names_them(ctl, device_server, gpus, processes):
    await gpus.create(plain_gpu("a"))
    await gpus.add_finalizer("a", "example.com/drain")
    timed_out = await call_ctl("--target", device_server.target, "delete", "gpu/a", "--timeout=0.05")
    assert timed_out.returncode > 0
    assert "gpu/a still waits for example.com/drain" in timed_out.stderr
    assert (await ctl("delete", "gpu/a", "--no-wait")).stdout == ""

    waiting = processes.start("device-ctl", "delete", "gpu/a", NVIDIA_DEVICE_API_TARGET=device_server.target)
    await waiting.logs("gpu/a is being deleted, and waits for example.com/drain")
    assert waiting.poll() is None
    await gpus.remove_finalizer("a", "example.com/drain")
    assert await waiting.ends() == 0
    assert waiting.log.endswith("gpu/a deleted\n")
