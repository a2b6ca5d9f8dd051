"""RDMA ports as sysfs shows them."""

import os

import pytest

from deviceapi_client import Clientset
from deviceapi_server.driver.rdma import reader
from deviceapi_server.driver.rdma.sysfs import SysfsNetwork
from tests.support.helpers import checks, ready, until
from tests.support.sysfs import SysfsTree

ROUTES = """Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT
bond0\t00000000\t0100000A\t0003\t0\t0\t100\t00000000\t0\t0\t0
rdma0\t00000000\t0100A8C0\t0003\t0\t0\t900\t00000000\t0\t0\t0"""


@pytest.fixture
def tree(folder):
    return SysfsTree(folder / "host")


def read(tree, device, *counted):
    return SysfsNetwork(tree.root).ports_of(device, counted)


def test_two_ports_of_one_device_and_the_rate_of_one_that_is_down(tree):
    tree.add("ibP2p3s0", "0002:03:00.0", ports=2)
    tree.write(tree.port("ibP2p3s0"), rate="2.5 Gb/sec (1X SDR)")
    tree.write(tree.port("ibP2p3s0", 2), state="1: DOWN", phys_state="3: Disabled", rate="40 Gb/sec (4X QDR)")
    up, down = read(tree, "ibP2p3s0")
    assert (up.pci_address, up.number, up.state, up.rate_gbps, up.pcie_width) == ("0002:03:00.0", 1, "Active", 2.5, 16)
    assert (up.pci_bridges, up.numa_node, up.counters) == (("0000:15:01.0", "0000:16:00.0"), None, None)
    assert (down.number, down.state, down.physical_state, down.rate_gbps) == (2, "Down", "Disabled", 0)


def test_virtual_functions_and_software_devices_have_no_ports(tree):
    card = tree.add("mlx5_0", "0000:19:00.0")
    tree.link(tree.add("mlx5_1", "0000:19:00.2") / "physfn", card)
    tree.write(tree.port("rxe0"), state="4: ACTIVE")
    assert [len(read(tree, device)) for device in ("mlx5_0", "mlx5_1", "rxe0")] == [1, 0, 0]


def test_management_ports_are_known_by_the_default_route_or_their_product_data(tree):
    tree.add("roce0", "0000:19:00.0", link_layer="Ethernet", interface="rdma0")
    tree.add("mlx5_bond_0", "0000:29:00.0", link_layer="Ethernet", interface="ens1")
    tree.link(tree.root / "sys/class/net/bond0/lower_ens1", tree.root / "sys/class/net/ens1")
    tree.write(tree.root / "proc/1/net", route=ROUTES)
    assert [read(tree, device)[0].has_default_route for device in ("roce0", "mlx5_bond_0")] == [False, True]

    (tree.add("mlx5_4", "0000:05:00.0") / "vpd").write_bytes(b"\x82\x10VA\x20MLX:SMDL=SW_MNG:MODL=C7010Z")
    tree.add("mlx5_5", "0000:05:00.2")
    assert [read(tree, device)[0].manages_nvswitches for device in ("roce0", "mlx5_4", "mlx5_5")] == [False, True, True]


def test_efa_is_known_by_its_vendor_and_has_counters_of_its_own(tree):
    tree.add("rdmap79s0", "0000:4f:00.0", link_layer="Unknown", vendor="0x1d0f")
    tree.write(tree.port("rdmap79s0") / "counters", link_downed="N/A (no PMA)", symbol_error="N/A (no PMA)")
    tree.write(tree.port("rdmap79s0") / "hw_counters", rx_drops=7)
    (port,) = read(tree, "rdmap79s0", "0000-4f-00-0-p1")
    assert (port.link_layer, port.counters) == ("EFA", {"rx_drops": 7})


def test_a_read_that_fails_is_never_taken_for_a_value(tree):
    tree.write(tree.add("mlx5_0", "0000:19:00.0"), current_link_width=255)
    (counter := tree.port("mlx5_0") / "counters/symbol_error").unlink()
    counter.mkdir()
    (port,) = read(tree, "mlx5_0", "0000-19-00-0-p1")
    assert (port.state, port.pcie_width, port.counters, port.has_failing_counters) == ("Active", 0, None, True)
    tree.write(tree.port("mlx5_0"), state="")
    (port,) = read(tree, "mlx5_0")
    assert (port.state, port.error) == ("", "the kernel gives no known state")


def test_a_card_that_a_virtual_machine_or_a_pod_has_is_not_gone(tree):
    network = SysfsNetwork(tree.root)
    tree.add("mlx5_0", "0000:19:00.0")
    driver = tree.add("mlx5_1", "0000:29:00.0") / "driver"
    driver.unlink()
    tree.link(driver, tree.root / "sys/bus/pci/drivers/vfio-pci")
    addresses = ("0000:19:00.0", "0000:29:00.0", "0000:39:00.0")
    assert list(map(network.is_given_away, addresses)) == [False, True, False]
    tree.write(tree.root / "sys/module/ib_core/parameters", netns_mode="N")
    assert list(map(network.is_given_away, addresses)) == [True, True, False]


async def test_a_card_that_hangs_holds_up_no_other_and_is_read_again_once_it_answers(tree, monkeypatch):
    monkeypatch.setattr(reader, "PATIENCE_SECONDS", 0.3)
    devices = ["mlx5_0", "mlx5_1", "mlx5_2"]
    for index, device in enumerate(devices):
        tree.add(device, f"0000:{index}9:00.0")
    (state := tree.port("mlx5_1") / "state").unlink()
    os.mkfifo(state)
    with reader.PortReader(SysfsNetwork(tree.root)) as ports:

        async def answering():
            return list(await ports.read(devices, ()))

        async def answer_is(expected):
            return await answering() == expected

        await until(lambda: answer_is(["mlx5_0", "mlx5_2"]))
        writer = os.open(state, os.O_WRONLY)
        tree.write(tree.port("mlx5_1"), state="4: ACTIVE")
        os.close(writer)
        await until(lambda: answer_is(devices))


async def test_the_real_server_follows_a_port_through_a_rename_and_a_loss(node, processes):
    tree = SysfsTree(node.root)
    function = tree.add("mlx5_0", "0000:19:00.0")
    node.install()
    server = await node.serve(f"--host-root={tree.root}")
    async with Clientset(processes.target) as clientset:
        nics = clientset.device_v1alpha1.nics
        await nics.wait_for("0000-19-00-0-p1", condition="Ready", timeout=30)
        server.terminate()
        await server.ends()

        tree.folder_of("mlx5_0").rename(tree.folder_of("ibp25s0"))
        tree.write(function / "infiniband/mlx5_0/ports/1", state="1: DOWN", phys_state="2: Polling")
        await node.serve(f"--host-root={tree.root}")
        nic = await nics.wait_for("0000-19-00-0-p1", condition="Ready", status="False", timeout=30)
        assert ready(nic).message == "ibp25s0 (0000:19:00.0) is down (Polling)"
        assert (await checks(clientset))["NicsReady"].status == "False"
