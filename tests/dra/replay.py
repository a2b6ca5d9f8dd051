"""Compares `device-apiserver --dra` with the recorded answers of NVIDIA's DRA driver.

python -m tests.dra.replay RECORDINGS

Each node file gets a mount namespace, in which the recordings' own tools lay out the machine and stand in for NVML.
"""

import asyncio
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from deviceapi.clock import Clock
from deviceapi.internal.runtime.sockets import call_once
from deviceapi.wire import dra_v1 as wire
from deviceapi_fake._cluster_api import ClusterApi
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import until

NODE, DRIVER_ROOT, HOOK = "lab-node", "/run/nvidia/driver", "/usr/bin/nvidia-ctk"
SOCKET = Path("/var/lib/kubelet/plugins_registry/gpu.nvidia.com-device-api-reg.sock")
CDI_ROOT = Path("/var/run/cdi")
SMI_CALLS = Path("/var/run/nvidia-smi-calls")


def cases_in(recordings):
    """Not the slice with consumable capacity, which we lack, nor a case whose claims never reach a driver."""
    files = {path.stem: json.loads(path.read_text()) for path in sorted(recordings.glob("conformance/dra/**/*.json"))}

    def is_ours(name, case):
        if name.startswith("slice-"):
            return "args" not in case
        return "claims" in case and any(each.get("allocation") for each in case["claims"].values())

    return {name: case for name, case in files.items() if is_ours(name, case)}, files["common"]


def as_recorded(node):
    """With the PCI tree and the MPS program that were added for the recordings."""
    system = {}
    for path, what in node["system"].items():
        if path.startswith("/sys/bus/pci/devices/"):
            address = path.split("/")[5]
            root = "pci0000:00" if int(address.split(":")[1], 16) < 0x80 else "pci0000:80"
            system[path.replace("/devices/", f"/{root}/")] = what
            system[f"/sys/bus/pci/devices/{address}"] = f"link ../{root}/{address}"
        else:
            system[path] = what
    return node | {"system": system, "driver_root": node["driver_root"] | {"usr/bin/nvidia-cuda-mps-control": "exec"}}


async def call(method, name, answer):
    request = wire.ClaimNames(claims=[name]).SerializeToString()
    path = f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}"
    return answer.FromString(await call_once(SOCKET, path, request, 20)).claims[name.uid]


def compare_slice(tools, cluster, case):
    (ours,) = (each for key, each in cluster.store.objects.items() if key.plural == "resourceslices")
    owners = [each | {"uid": "<UID>"} for each in ours["metadata"]["ownerReferences"]]

    def by_name(spec):
        return spec | {"devices": {each["name"]: each for each in spec["devices"]}}

    return tools["differ"](case["metadata"]["ownerReferences"], owners, "owner") or tools["differ"](
        by_name(case["spec"]), by_name(ours["spec"]), "spec"
    )


def uses_mps(recorded):
    configs = (recorded.get("allocation") or {}).get("config", ())
    return any(each["opaque"]["parameters"].get("sharing", {}).get("strategy") == "MPS" for each in configs)


def is_unsupported(case):
    return "claims" in case and all(map(uses_mps, case["claims"].values()))


def compare_smi_calls(case, key):
    calls = SMI_CALLS.read_text().splitlines()
    SMI_CALLS.write_text("")
    wanted = [] if is_unsupported(case) else case.get(key, [])
    return [] if calls == wanted else [f"{key}: wanted {wanted}, got {calls}"]


def compare_claim(tools, recorded, common, uid, answer):
    if uses_mps(recorded):
        return None if "sharing 'MPS' is not supported" in answer.error else f"MPS is not refused by name: {answer}"
    if "TimeSlicingSettings" in recorded["prepare"].get("error", ""):  # We need no such gate.
        return None if answer.devices else f"time-slicing is refused: {answer.error}"
    if error := recorded["prepare"].get("error"):
        return None if error.rpartition(" ")[2].strip('"') in answer.error else f"wanted {error}, got {answer}"

    def theirs(value):
        return json.loads(json.dumps(value).replace("<UID>", uid).replace("<HOOK>", HOOK))

    granted = {"devices": tools["unordered"](map(tools["plain"], answer.devices))} if answer.devices else answer.error
    wanted = {"devices": tools["unordered"](theirs(recorded["prepare"]["devices"]))}
    if problem := tools["differ"](wanted, granted, "prepare"):
        return problem
    file = theirs(recorded["cdi_file"])
    spec = theirs(recorded["cdi"] | {"containerEdits": common["containerEdits"]})
    written = json.loads((CDI_ROOT / file).read_text())
    for hook in written["containerEdits"]["hooks"]:  # NVIDIA's driver brings a program for hooks alone.
        hook["args"][:2] = ["nvidia-cdi-hook"]
    return tools["differ"](*(tools["cdi_view"]({file: by_device_number(each)}) for each in (spec, written)), "cdi")


def by_device_number(spec):
    """The host has each device node in /dev and under the driver's root, and either gives the same device."""
    for holder in (spec, *spec["devices"]):
        for node in holder["containerEdits"].get("deviceNodes", ()):
            node["hostPath"] = str(Path(node.get("hostPath", node["path"])).stat().st_rdev)
    return spec


async def compare_claims(tools, cluster, case, common):
    """They are prepared together, as they were when recorded."""
    names, problems = [], []
    for name, recorded in case["claims"].items():
        if not recorded.get("allocation"):
            continue  # The scheduler found no device for it.
        claim = {
            "metadata": {"name": name},
            "spec": {"devices": recorded["spec"]},
            "status": {"allocation": {"devices": recorded["allocation"]}},
        }
        uid = cluster.store.create(Key("resourceclaims", "default", name), claim)["metadata"]["uid"]
        names.append(wire.ClaimName(namespace="default", name=name, uid=uid))
        answer = await call("NodePrepareResources", names[-1], wire.Preparations)
        if problem := compare_claim(tools, recorded, common, uid, answer):
            problems.append(f"{name}: {problem}")
    problems += compare_smi_calls(case, "nvidia_smi_calls")
    for name in names:
        await call("NodeUnprepareResources", name, wire.Endings)
        cluster.store.delete(Key("resourceclaims", "default", name.name))
    problems += compare_smi_calls(case, "nvidia_smi_calls_on_unprepare")
    return "; ".join([*problems, *(f"{path.name} is left" for path in CDI_ROOT.glob("*-claim_*"))])


async def replay(tools, cases, common):
    cluster, failures = ClusterApi(Clock()), 0
    cluster.store.create(Key("nodes", "", NODE), {"metadata": {"name": NODE}})
    state = tools["STATE"]
    variables = os.environ | {"NVML_STUB_NODE": f"{state}/node.json", "NVML_STUB_EVENTS": f"{state}/events"}
    variables["DEVICE_API_KERNEL_LOG"] = "false"
    async with cluster.serving():
        server = await asyncio.create_subprocess_exec(
            Path(sys.executable).with_name("device-apiserver"),
            *("--dra", f"--kubeconfig={cluster.kubeconfig}", f"--node-name={NODE}", "--log-level=error"),
            *(f"--driver-root={DRIVER_ROOT}", f"--container-driver-root={DRIVER_ROOT}", "--metrics-bind-address="),
            "--cdi-disable-hooks=update-application-profile",  # NVIDIA's device plugin has it, and its driver not yet.
            env=variables,
        )
        try:
            await until(lambda: any(each.get("spec", {}).get("devices") for each in cluster.store.objects.values()))
            await until(SOCKET.exists)
            for name, case in cases.items():
                if "spec" in case:
                    problem = compare_slice(tools, cluster, case)
                else:
                    problem = await compare_claims(tools, cluster, case, common)
                outcome = f"unsupported {name}: it is refused by name" if is_unsupported(case) else f"ok {name}"
                print(f"FAIL {name}: {problem}" if problem else outcome, flush=True)
                failures += bool(problem)
        finally:
            server.terminate()
            await server.wait()
    return failures


def inside(recordings, node_name, scratch):
    assert Path("/proc/self/ns/mnt").readlink() != Path(f"/proc/{os.getppid()}/ns/mnt").readlink()
    tools = runpy.run_path(str(recordings / "tools/replay-plugin"))
    cases, common = cases_in(recordings)
    node = json.loads((recordings / f"conformance/plugin/nodes/{node_name}.json").read_text())
    library = (scratch / "nvml.so").read_bytes()
    tools["enter_private_root"](Path(tempfile.mkdtemp(dir=scratch)), DRIVER_ROOT)
    tools["write_node_files"](as_recorded(node), {}, DRIVER_ROOT, library)
    (tools["STATE"] / "node.json").write_text(json.dumps(node))
    (tools["STATE"] / "events").touch()
    SOCKET.parent.mkdir()
    SMI_CALLS.touch()
    Path(DRIVER_ROOT, "usr/bin/nvidia-smi").write_text(f'#!/bin/sh\necho "$*" >>{SMI_CALLS}\n')
    return asyncio.run(replay(tools, {name: each for name, each in cases.items() if each["node"] == node_name}, common))


def main(recordings):
    with tempfile.TemporaryDirectory(prefix="replay-dra-") as scratch:
        flags = ["-O2", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libnvidia-ml.so.1", "-Wl,-z,nodelete"]
        subprocess.run(["cc", *flags, "-o", f"{scratch}/nvml.so", recordings / "tools/nvml_stub.c"], check=True)
        unshare = ["unshare", "--mount", "--propagation", "private", sys.executable, "-m", __spec__.name]
        nodes = sorted({case["node"] for case in cases_in(recordings)[0].values()})
        return max(subprocess.run([*unshare, recordings, node, scratch], check=False).returncode != 0 for node in nodes)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    sys.exit(inside(folder, sys.argv[2], Path(sys.argv[3])) if sys.argv[2:] else main(folder))
