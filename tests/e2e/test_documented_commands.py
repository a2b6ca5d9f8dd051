"""Runs, in the image, the commands that the docs give for it. They are read from the docs, so they cannot drift."""

import re

import pytest
import yaml

from tests.e2e.driver_root import DRIVER_CONTAINER_ROOT, GPUS, STUB_VARIABLES, write_program
from tests.e2e.lab import CHART, NODE, ROOT, eventually

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600), pytest.mark.usefixtures("image", "no_repair_leftovers")]

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RECOVERY = (ROOT / "docs/repair.md").read_text()


def code_blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def is_ready(lab, uuid):
    (gpu,) = (each for each in lab.gpus() if each["metadata"]["name"] == uuid)
    return any(each["type"] == "Ready" and each["status"] == "True" for each in gpu["status"]["conditions"])


def install(lab, helm, **values):
    """Returns the pod's name, once it is ready."""
    helm("install", CHART, "--create-namespace", affinity={}, **values)
    return lab.ready_pod("app.kubernetes.io/name=node-device-api", "gpus")


def run_as_documented(lab, script, pod, uuid):
    return lab.run("env", f"POD={pod}", f"GPU={uuid}", "sh", "-ec", script)


def recovery_script():
    """The lines of the recovery by hand that run in our pod."""
    (block,) = (each for each in code_blocks("sh") if each.startswith("ctl()"))
    return "\n".join(line for line in block.splitlines() if line.startswith("ctl"))


def test_the_reset_by_hand_runs_the_drivers_nvidia_smi(lab, helm, driver_roots):
    driver_roots.start_driver_container(driver_roots.whole_file_system("driver", reset_code=0))
    pod = install(lab, helm, privileged=True, extraEnv=STUB_VARIABLES)
    uuid = GPUS[1]["uuid"]
    driver_roots.wait_until_xids_are_heard()
    driver_roots.raise_xid(1, 48)
    eventually(lambda: is_ready(lab, uuid), False)

    printed = run_as_documented(lab, recovery_script(), pod, uuid)

    assert f"driver was asked to reset {uuid}" in printed
    eventually(lambda: is_ready(lab, uuid))


def test_device_check_finds_the_driver_from_the_deployed_pod(lab, helm, driver_roots):
    (command,) = re.findall(r"kubectl exec .* -- device-check", (ROOT / "docs/device-check.md").read_text())
    root = driver_roots.whole_file_system("driver", "nvidia-uvm")
    driver_roots.add_cuda_and_reports(root)
    driver_roots.start_driver_container(root)
    hook = {"name": "NVIDIA_CDI_HOOK_PATH", "value": "/usr/bin/true"}
    pod = install(lab, helm, privileged=True, extraEnv=[*STUB_VARIABLES, hook])

    done = lab.attempt("env", f"POD={pod}", "sh", "-c", f"{command} --kernel-log=false")

    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"^passed +cuda", done.stdout, re.MULTILINE)) == len(GPUS)
    assert re.search(r"^passed +facts", done.stdout, re.MULTILINE)


def test_the_burn_in_tests_the_repaired_gpu_alone(lab, helm, driver_roots):
    (example,) = (yaml.safe_load(each) for each in code_blocks("yaml") if "burnInCommand" in each)
    root = driver_roots.whole_file_system("driver", reset_code=0)
    driver_roots.start_driver_container(root)
    # It fails, since repair's status then shows what it printed.
    write_program(root / "dcgmi", '#!/bin/sh\necho "dcgmi got $*."\nexit 1\n')
    # This mount is in the lab's own namespace, and so changes nothing on the machine.
    lab.run("mount", "-t", "tmpfs", "programs", "/usr/local/sbin")
    try:
        lab.run("cp", root / "dcgmi", "/usr/local/sbin")
        repair = example["repair"] | {"enabled": True, "maxAttempts": 1}
        install(lab, helm, repair=repair, extraEnv=STUB_VARIABLES, nvidiaDriverRoot=DRIVER_CONTAINER_ROOT)
        driver_roots.wait_until_xids_are_heard()
        driver_roots.raise_xid(2, 48)

        eventually(lambda: "NeedsPerson" in lab.repair_status())
        assert "dcgmi got diag -r 2 -i 2." in lab.repair_status()
    finally:
        lab.run("umount", "--lazy", "/usr/local/sbin")


def test_the_commands_for_any_pod_and_the_rehearsal_on_pretend_gpus(lab, helm):
    pod = install(lab, helm, fake={"enabled": True})
    notes = lab.run("helm", "get", "notes", "gpus", "-n", "gpus").replace(" POD ", f" {pod} ")
    texts = [notes, *(page.read_text() for page in PAGES)]
    doctors = {line for text in texts for line in re.findall(r"kubectl exec .* -- device-ctl doctor", text)}
    assert len(doctors) >= 2
    for command in doctors:
        eventually(lambda command=command: "kubelet" in lab.run("sh", "-c", command))

    uuid = lab.gpus()[0]["metadata"]["name"]
    guide = (ROOT / "docs/guides/answer-a-page.md").read_text()
    (inject,) = re.findall(r"-- (device-fake-server inject xid .*)", guide)
    (reset,) = re.findall(r"`on_node (release .*?)`", guide)
    lab.run_beside_the_server("sh", "-c", inject)
    eventually(lambda: is_ready(lab, uuid), False)
    (shorthands,) = (block for block in code_blocks("sh") if "on_node()" in block)
    lab.run("env", f"NODE={NODE}", "sh", "-ec", f"{shorthands}on_node {reset}")
    eventually(lambda: is_ready(lab, uuid))

    (release,) = re.findall(r"`(release --no-reset .*? sleep) \d+`", RECOVERY)
    (clear,) = re.findall(r'`(clear "\$GPU")`', RECOVERY)
    lab.run_beside_the_server("sh", "-c", inject)
    eventually(lambda: is_ready(lab, uuid), False)
    define_ctl = recovery_script().splitlines()[0]
    run_as_documented(lab, f"{define_ctl}\nctl {release} 0\nctl {clear}", pod, uuid)
    eventually(lambda: is_ready(lab, uuid))
