"""The labels: in the GpuNode, and from `device-labels`."""

import json
import os
import re
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceapi.internal.codec.names import check_label_value, check_qualified_name
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_fake import FakeServer
from deviceapi_fake._profiles import load_profile
from deviceapi_server.config.settings import Settings
from deviceapi_server.config.sharing import Naming, NamingRule, Sharing, SharingRule
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.labels.host import HostLabels, read_host
from deviceapi_server.labels.labels import labels_of
from deviceapi_server.node.model.devices import KnownGpu
from tests.support.helpers import until
from tests.support.nvml import gpu
from tests.support.processes import refusal, run

GPU = "nvidia.com/gpu"
HOST = HostLabels("A Machine", {})


def short(labels):
    return {key.removeprefix("nvidia.com/"): value for key, value in labels.items()}


async def labels_in(clientset):
    (node,) = (await clientset.device_v1alpha1.gpu_nodes.list()).items
    return short(node.status.labels)


def gpus_of(*products):
    return [
        KnownGpu(f"GPU-{n}", Hardware(product_name=name, index=n, driver_version="1.2"), True)
        for n, name in enumerate(products)
    ]


async def test_they_follow_the_mig_layout_and_the_config_and_outlast_a_release(folder):
    (config := folder / "config.yaml").write_text("flags: {migStrategy: mixed}")
    async with (
        FakeServer(f"--config-file={config}", profile="a100-mig") as server,
        server.kubelet(),
        server.clientset() as clientset,
    ):
        first = await labels_in(clientset)
        assert first["gpu.count"] == "0"
        assert first["mig-1g.5gb.count"] == "9"
        assert first["mig-3g.20gb.slices.gi"] == "3"
        async with clientset.device_v1alpha1.gpus.released(server.gpus[0]):
            await server.settle()
            assert await labels_in(clientset) == first

        await server.set_mig_devices(1, [])
        config.write_text(
            "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 3}]}}\nflags: {migStrategy: mixed}"
        )
        await server.reload()
        await server.settle()
        labels = await labels_in(clientset)
    assert labels["gpu.count"] == "1"
    assert labels["gpu.replicas"] == "3"
    assert labels["gpu.product"] == "NVIDIA-A100-SXM4-40GB-SHARED"
    assert not [key for key in labels if key.startswith("mig-3g")]


@given(st.permutations(["B", "A", "C", "B", "C"]))
def test_of_mixed_products_the_commonest_is_described_in_any_order(products):
    labels = short(labels_of(gpus_of(*products), (), HOST, Settings()))
    assert labels["gpu.product"] == "B"
    assert labels["gpu.count"] == "2"


@given(st.text(max_size=90), st.text(max_size=90), st.integers(1, 52))
def test_every_label_is_legal(product, machine, length):
    settings = Settings(naming=Naming((NamingRule("*", f"nvidia.com/{'n' * length}"),)))
    for key, value in labels_of(gpus_of(product), (), HostLabels(machine, {}), settings).items():
        check_qualified_name(key, "")
        check_label_value(value, "")


def test_named_resources_get_labels_of_their_own_and_excluded_gpus_none():
    settings = Settings(naming=Naming((NamingRule("B", "nvidia.com/b"),)), excluded_gpus=("0",))
    labels = short(labels_of(gpus_of("Display", "A", "B", "B"), (), HOST, settings))
    assert [labels[key] for key in ("gpu.product", "gpu.count", "b.product", "b.count")] == ["A", "1", "B", "2"]


def described(labels, resource):
    return [labels.get(f"{resource}.{key}") for key in ("product", "count", "replicas", "sharing-strategy")]


def test_a_partly_renamed_resource_is_described_as_it_is_offered():
    naming = Naming((NamingRule("A", "nvidia.com/a"),))
    sharing = Sharing((SharingRule("nvidia.com/a", 4, "nvidia.com/a-shared", ("2", "3")),))
    labels = short(labels_of(gpus_of(*"A" * 8), (), HOST, Settings(naming=naming, sharing=sharing)))
    assert described(labels, "a") == ["A", "6", "1", "none"]
    assert described(labels, "a-shared") == ["A", "2", "4", "time-slicing"]


def test_a_resource_renamed_as_a_whole_keeps_the_labels_of_its_first_name():
    sharing = Sharing((SharingRule(GPU, 4, f"{GPU}.shared"),))
    labels = short(labels_of(gpus_of("A", "A"), (), HOST, Settings(sharing=sharing)))
    assert described(labels, "gpu") == ["A", "2", "4", "time-slicing"]
    assert "gpu.shared.count" not in labels


def test_the_model_stays_when_every_gpu_has_another_name():
    gpus = gpus_of("A")
    gpus[0].hardware.MergeFrom(Hardware(memory_bytes=2**30, compute_capability="8.0"))
    labels = short(labels_of(gpus, (), HOST, Settings(naming=Naming((NamingRule("*", "nvidia.com/a"),)))))
    assert described(labels, "gpu") == ["A", "0", "0", "none"]
    assert [labels[f"gpu.{key}"] for key in ("family", "memory", "compute.major")] == ["ampere", "1024", "8"]


def test_a_whole_gpu_wins_over_more_in_mig_mode():
    gpus = gpus_of("A", "A", "B")
    gpus[0].hardware.mig_enabled = gpus[1].hardware.mig_enabled = True
    assert described(short(labels_of(gpus, (), HOST, Settings())), "gpu") == ["B", "1", "1", "none"]


async def test_an_excluded_gpu_has_no_say_in_the_clique():
    async with FakeServer("--exclude-gpus=0", gpus=2) as server, server.clientset() as clientset:
        for index, clique in enumerate(["a.1", "b.1"]):
            await server.set_vitals(index, fabric_state="Completed", fabric_clique=clique)
        await server.settle()
        assert (await labels_in(clientset))["gpu.clique"] == "b.1"


def test_the_program_gives_an_excluded_gpu_no_say_in_the_clique(node):
    fabric = {"fabric_state": 3, "fabric_status": 0, "cluster": 0xAB}
    node.describe([gpu(index, vitals=fabric | {"clique": index}) for index in range(2)])
    node.install()
    flags = "--oneshot", "--use-node-feature-api=false", "--output-file=", f"--container-driver-root={node.root}"
    printed = run("device-labels", *flags, "--exclude-gpus=0", **node.variables).stdout
    assert "nvidia.com/gpu.clique=00000000-0000-0000-0000-0000000000ab.1" in printed.splitlines()


def test_mps_with_a_gpu_in_mig_mode_is_only_not_capable():
    gpus = [KnownGpu(uuid, hardware, True) for uuid, hardware in load_profile("a100-mig", 1, "n").gpus.items()]
    labels = short(labels_of(gpus, (), HOST, Settings(sharing=Sharing((SharingRule(GPU, 2, GPU),), mps=True))))
    assert labels["mps.capable"] == "false"
    assert labels["gpu.product"] == "NVIDIA-A100-SXM4-40GB"


def test_a_fact_that_cannot_be_read_has_no_label(folder):
    lost = KnownGpu("GPU-lost", Hardware(), False)
    labels = short(labels_of([lost], (), read_host(str(folder / "absent"), Kernel(folder)), Settings()))
    assert labels.keys() == {"gpu.count", "gpu.replicas", "gpu.sharing-strategy", "mps.capable"}


@pytest.mark.parametrize(("is_capable", "label"), [(True, "true"), (False, None)])
def test_one_gpu_can_show_that_a_node_has_mig_but_not_that_it_has_none(is_capable, label):
    (known,) = gpus_of("A100")
    known.hardware.mig_capable = is_capable
    lost = KnownGpu("GPU-lost", Hardware(product_name="A100", index=1), False)
    assert short(labels_of([known, lost], (), HOST, Settings())).get("mig.capable") == label


VGPU = b"VF" + bytes([7, 3, 0, 0, 22]) + b"570.86.10\0r570_00\0\0\0"


@pytest.mark.parametrize(
    ("capabilities", "size", "labels"),
    [
        (bytes([1, 0x44, 0, 0, 9, 0, 30]) + VGPU, 256, ["true", "570.86.10", "r570_00"]),
        (bytes([9, 0, 9]) + b"VF" + bytes([7, 0]), 256, ["true"]),
        (bytes([1, 0x40]), 256, ["false"]),
        (b"", 64, []),
    ],
    ids=["a vGPU", "a record with no length", "a list that loops", "unprivileged"],
)
def test_a_vgpu_is_told_from_its_pci_configuration(folder, capabilities, size, labels):
    (device := folder / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    config = bytearray(256)
    config[0x06], config[0x34], config[0x40 : 0x40 + len(capabilities)] = 0x10, 0x40, capabilities
    (device / "config").write_bytes(config[:size])
    (device / "vendor").write_text("0x10de\n")
    assert list(read_host("", Kernel(folder)).vgpu.values()) == labels


async def test_the_program_keeps_a_file_holds_no_driver_and_outlasts_a_bad_config(node, processes, folder):
    node.install()
    output, config = folder / "features.d/gfd", folder / "config.yaml"
    config.write_text(
        json.dumps({"flags": {"useNodeFeatureAPI": False, "GFD": {"OutputFile": str(output), "noTimestamp": True}}})
    )
    variables = node.variables | {
        "GFD_MIG_STRATEGY": "mixed",
        "MIG_STRATEGY": "single",
        "DEVICE_LIST_STRATEGY": "nonsense",
    }
    program = processes.start(
        "device-labels", f"-config-file={config}", f"--container-driver-root={node.root}", **variables
    )
    await until(output.exists)
    labels = short(dict(line.split("=") for line in output.read_text().splitlines()))
    assert labels["gpu.count"] == "4"
    assert labels["mig.strategy"] == "mixed"
    assert ("gfd.timestamp" in labels) is False
    assert not re.search("libnvidia-ml", (folder / f"/proc/{program.pid}/maps").read_text())

    config.write_text("sharing: [")
    os.kill(program.pid, signal.SIGHUP)
    await program.logs("the running one stays")
    assert output.exists()
    program.terminate()
    assert await program.ends() == 0
    assert output.exists() is False


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ((), "needs --node-name"),
        (("--node-name=a", "--namespace=caf\udce9"), "is not UTF-8"),
        (("--sleep-interval=soon",), "is not a duration"),
        (("--device-discovery-strategy=vfio",), "not one of"),
    ],
)
def test_the_program_refuses_what_it_cannot_do(flags, told):
    assert told in refusal(run("device-labels", *flags))
