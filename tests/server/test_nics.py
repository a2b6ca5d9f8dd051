"""The checks of network ports, on the fake's ports and a clock that the test moves."""

import contextlib

import pytest

from deviceapi import errors
from deviceapi.health import Health, Scope, Severity, findings, health_of
from deviceapi_fake import FakeClock, FakeServer
from tests.support.commands import call_ctl
from tests.support.helpers import inside, ready, statistic, unhealthy

pytestmark = pytest.mark.usefixtures("loop_errors")
STEP = 60
FIRST = "0000-19-00-0-p1"
DEAD = "mlx5_core 0000:19:00.0: poll_health:801:(pid 0): device's health compromised - reached miss count"
HOT = "mlx5_core 0000:19:00.0: temp_warn:170:(pid 0): High temperature on sensors with bit set 0 1"


class Node:
    def __init__(self, server, clientset, clock):
        self.server, self.api, self.clock = server, clientset.device_v1alpha1, clock

    async def problems(self):
        """By device."""
        nics = (await self.api.nics.list()).items
        return {nic.status.device: [each.reason for each in nic.status.problems] for nic in nics if nic.status.problems}

    async def after(self, seconds=0, **values):
        """Changes mlx5_0, which is beside GPU 0, and returns its problems."""
        await self.server.set_nic("mlx5_0", **values)
        for passed in range(0, seconds, STEP):  # This is quicker than `run_for`, which stops at every poll.
            self.clock.advance(min(STEP, seconds - passed))
            await self.server.settle()
        return (await self.problems()).get("mlx5_0", [])

    async def health(self):
        """That of the node, and then that of each GPU."""
        gpus = [await self.api.gpus.get(name) for name in self.server.gpus]
        return list(map(health_of, [await self.api.gpu_nodes.get("fake-node"), *gpus]))

    async def ctl(self, *arguments, code=0):
        done = await call_ctl(*arguments, NVIDIA_DEVICE_API_TARGET=self.server.target)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr


@pytest.fixture
async def start(tmp_path):
    async def start(checks="", profile="h100"):
        (config := tmp_path / "config.yaml").write_text(f"health: {{checks: {{{checks}}}}}")
        count = 2 if isinstance(profile, str) else None
        clock = FakeClock(frozen=True)
        server = FakeServer(f"--config-file={config}", gpus=count, profile=profile, clock=clock)
        await stack.enter_async_context(server)
        node = Node(server, await stack.enter_async_context(server.clientset()), clock)
        await server.settle()
        return node

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def node(start):
    return await start()


@pytest.fixture
def with_nics(start, tmp_path):
    async def with_nics(*nics, checks=""):
        (profile := tmp_path / "node.yaml").write_text(f"gpus: [{{count: 4}}]\nnics: [{', '.join(nics)}]")
        return await start(checks, profile)

    return with_nics


async def test_each_port_is_served_and_one_with_no_cable_is_no_problem(node):
    await node.after(400)
    first, uncabled, second = (await node.api.nics.list()).items
    assert (first.metadata.name, first.spec.pci_address, first.spec.port) == (FIRST, "0000:19:00.0", 1)
    status = first.status
    assert (status.role, status.link_layer, status.state, status.rate_gbps) == ("Fabric", "InfiniBand", "Active", 400)
    assert [first.status.near_gpus, second.status.near_gpus] == [[gpu] for gpu in node.server.gpus]
    assert ready(first).status == "True"
    assert (uncabled.status.role, uncabled.status.rate_gbps, findings(uncabled)) == ("Unused", 0, [])
    assert await node.health() == [Health.HEALTHY] * 3


async def test_a_port_that_is_down_warns_and_its_gpu_is_given_out_last(node):
    async with node.server.kubelet() as kubelet:
        assert await node.after(state="Down") == ["NicDown"]
        assert await node.health() == [Health.DEGRADED, Health.DEGRADED, Health.HEALTHY]
        (finding,) = findings(await node.api.nics.get(FIRST))
        assert (finding.scope, finding.severity, finding.action) == (Scope.NIC, Severity.WARNING, "")
        assert unhealthy(kubelet) == []
        await kubelet.admit("job")
        assert (await node.api.gpus.get(node.server.gpus[1])).status.allocations
    assert statistic(node.server, "nic_problem", "fake-node", FIRST, "mlx5_0", "NicDown") == 1

    assert await node.after(55, state="Active") == ["NicDown"]
    assert await node.after(10) == []
    assert await node.health() == [Health.HEALTHY] * 3


async def test_a_check_that_fails_takes_out_the_near_gpu_alone_and_stops_no_job(start):
    node = await start("nicDown: {action: fail, clearAfter: 0s}")
    async with node.server.kubelet() as kubelet:
        await node.after(state="Down")
        assert unhealthy(kubelet) == node.server.gpus[:1]
        (finding,) = findings(await node.api.gpus.get(node.server.gpus[0]))
        assert (finding.reason, finding.action, finding.affects_running_pods) == ("NicDown", "", False)
        await node.server.restart()
        await node.server.settle()
        assert unhealthy(kubelet) == node.server.gpus[:1]
        await node.after(state="Active")
        assert unhealthy(kubelet) == []


@pytest.mark.parametrize(("action", "health"), [("warn", Health.DEGRADED), ("fail", Health.UNHEALTHY)])
async def test_with_no_port_beside_a_gpu_a_bad_one_concerns_them_all(with_nics, action, health):
    node = await with_nics("{}", "{}", checks=f"nicDown: {{action: {action}}}")
    await node.after(state="Down")
    assert await node.health() == [health] * 5


@pytest.mark.parametrize(
    ("bad", "good", "delay", "reason"),
    [
        ({"rate_gbps": 200}, {"rate_gbps": 400}, 0, "NicRate"),
        ({"pcie_width": 8}, {"pcie_width": 16}, 0, "NicPcieWidth"),
        ({"state": "Init"}, {"state": "Active"}, 120, "NicInactive"),
    ],
)
async def test_a_port_is_judged_by_what_it_has_been_even_after_a_reboot(node, bad, good, delay, reason):
    if delay:
        assert await node.after(delay - 10, **bad) == []
        assert (await node.health())[0] is Health.DEGRADED
    assert await node.after(15, **bad) == [reason]
    await node.server.reboot()
    assert await node.after(delay + 5) == [reason]
    assert await node.after(65, **good) == []


async def test_a_link_that_comes_up_late_in_a_boot_is_sound_at_once(node):
    await node.after(state="Down")
    await node.server.reboot()
    assert await node.after() == ["NicDown"]
    assert await node.after(state="Active") == []


@pytest.mark.parametrize("seen_by", ["the polls", "the counter"])
async def test_three_losses_in_ten_minutes_are_flapping(node, seen_by):
    await node.after(link_downed=255 if seen_by == "the polls" else 0)
    await node.after(660)
    for count in (1, 2, 3):
        if seen_by == "the polls":  # The counter is stuck at its ceiling.
            await node.after(5, state="Down", link_downed=255)
            found = await node.after(70, state="Active")
        else:
            found = await node.after(70, link_downed=count)
        assert found == (["NicFlapping"] if count == 3 else [])
    assert await node.after(600) == []


async def test_only_a_rise_of_an_error_counter_counts(node):
    await node.server.stop()
    inside(node.server).node.network.set("mlx5_0", {"symbol_error": 65_000, "local_link_integrity_errors": 15})
    await node.server.start()
    assert await node.after(130) == []
    assert await node.after(130, symbol_error=3, local_link_integrity_errors=0) == []
    assert await node.after(130, symbol_error=100, port_xmit_wait=10**9, rnr_nak_retry_err=50) == []
    assert statistic(node.server, "nic_counter", "fake-node", FIRST, "mlx5_0", "port_xmit_wait") == 10**9
    assert await node.after(symbol_error=200) == ["NicErrors"]
    await node.server.restart()
    assert await node.after(500) == ["NicErrors"]
    assert await node.after(240) == []


async def test_a_port_that_vanishes_is_missed_until_it_returns_or_is_accepted(node):
    await node.server.unplug_nic("mlx5_0")
    assert await node.after(5) == []
    assert await node.after(10) == ["NicMissing"]
    await node.server.reboot()
    assert await node.after(15) == ["NicMissing"]
    assert "is gone, and is now forgotten" in await node.ctl("accept-nic", "mlx5_0")
    with pytest.raises(errors.NotFound):
        await node.api.nics.get(FIRST)
    await node.server.settle()
    assert await node.health() == [Health.HEALTHY] * 3


async def test_a_late_driver_does_not_hide_a_card_that_has_died(with_nics):
    node = await with_nics("{gpu: 0}", "{gpu: 1}", "{gpu: 1, state: Down}", "{linkLayer: Ethernet}")
    for nic in node.server.nics:
        await node.server.unplug_nic(nic)
    await node.server.reboot()
    await node.after(5)
    for nic in ("mlx5_1", "mlx5_2", "mlx5_3"):
        await node.server.plug_nic(nic)
    await node.after(120)
    assert await node.problems() == {"mlx5_0": ["NicMissing"]}


async def test_ports_that_get_other_addresses_at_a_boot_are_not_missed(with_nics):
    node = await with_nics("{}", "{}")
    await node.server.stop()
    network = inside(node.server).node.network
    network.ports = {
        name: port._replace(pci_address=f"7{port.pci_address[1:]}") for name, port in network.ports.items()
    }
    await node.server.reboot()
    await node.after(60)
    assert [nic.metadata.name[0] for nic in (await node.api.nics.list()).items] == ["7", "7"]
    assert await node.problems() == {}


async def test_dead_firmware_counts_even_if_the_card_seems_to_be_a_pods(node, monkeypatch):
    monkeypatch.setattr(inside(node.server).node.network, "is_given_away", lambda _: True)
    await node.server.unplug_nic("mlx5_0")
    assert await node.after(60) == []
    assert (await node.api.nics.get(FIRST)).status.role == "Hidden"
    await node.server.write_kernel_log(DEAD)
    assert await node.after() == ["NicFirmware"]
    assert ready(await node.api.nics.get(FIRST)).status == "False"


async def test_an_ethernet_port_stays_the_fabric_when_its_gpu_is_lost(with_nics):
    node = await with_nics("{linkLayer: Ethernet, gpu: 0}", "{linkLayer: Ethernet, gpu: 2}")
    await node.server.unplug_gpu(0)
    await node.server.reboot()
    await node.after(10)
    assert await node.after(state="Down") == ["NicDown"]


async def test_ports_that_no_subnet_manager_has_ever_made_active_are_a_problem(with_nics):
    node = await with_nics("{gpu: 0, state: Init}", "{gpu: 1, state: Init}")
    assert (await node.health())[0] is Health.DEGRADED
    assert await node.after(130) == ["NicInactive"]
    await node.ctl("accept-nic", "mlx5_0")
    assert await node.after(130) == []


async def test_ethernet_that_was_slow_from_the_start_shows_if_it_is_the_only_port_of_its_gpu(with_nics):
    slow, fast = "{linkLayer: Ethernet, gpu: %d, rateGbps: 25}", "{linkLayer: Ethernet, gpu: %d}"
    node = await with_nics(slow % 0, fast % 1, fast % 2, fast % 3, slow % 3)
    await node.after(310)
    assert await node.problems() == {"mlx5_0": ["NicBelowSiblings"]}


async def test_a_rate_that_flaps_is_written_once_a_minute(node):
    versions = set()
    for rate in [200, 400] * 12:
        assert await node.after(5, rate_gbps=rate) == ["NicRate"]
        versions.add((await node.api.nics.get(FIRST)).metadata.resource_version)
    assert len(versions) <= 3


async def test_counters_that_cannot_be_read_do_not_end_their_alarm(node):
    await node.after(130)
    assert await node.after(60, symbol_error=500) == ["NicErrors"]
    network = inside(node.server).node.network
    network.ports["mlx5_0"] = network.ports["mlx5_0"]._replace(has_failing_counters=True)
    assert await node.after(4500) == ["NicErrors"]


async def test_a_damaged_database_does_not_forget_what_a_port_has_been(folder):
    async with FakeServer(f"--datastore-endpoint=sqlite://{folder}/state.db", gpus=2, profile="h100") as server:
        await server.set_nic("mlx5_0", rate_gbps=200)
        await server.stop()
        (folder / "state.db").write_bytes(b"noise" * 1000)
        await server.start()
        await server.settle()
        async with server.clientset() as clientset:
            nic = await clientset.device_v1alpha1.nics.get(FIRST)
        assert [problem.reason for problem in nic.status.problems] == ["NicRate"]


async def test_an_accepted_rate_is_the_new_normal(node):
    assert await node.after(rate_gbps=200) == ["NicRate"]
    assert "200 Gb/s" in await node.ctl("accept-nic", FIRST)
    await node.server.restart()
    assert await node.after(400) == []
    assert await node.after(rate_gbps=100) == ["NicRate"]


async def test_dead_firmware_counts_until_a_reboot_and_heat_for_half_an_hour(node):
    await node.server.write_kernel_log(HOT)
    await node.server.write_kernel_log(DEAD)
    assert await node.after() == ["NicFirmware", "NicHot"]
    await node.server.restart()
    assert await node.after(1900) == ["NicFirmware"]
    assert (await node.api.gpus.get(node.server.gpus[0])).status.faults == []
    await node.server.reboot()
    assert await node.after() == []


@pytest.mark.parametrize("worse", ["state: Down", "rateGbps: 200", "pcieWidth: 8"])
async def test_a_card_that_was_bad_from_the_start_shows_beside_its_siblings(with_nics, worse):
    node = await with_nics(f"{{gpu: 0, {worse}}}", "{gpu: 1}", "{gpu: 2}", "{gpu: 3}", "{rateGbps: 100}")
    assert await node.after(290) == []
    await node.after(20)
    assert await node.problems() == {"mlx5_0": ["NicBelowSiblings"]}
    await node.ctl("accept-nic", "mlx5_0")
    assert await node.after(400) == []


async def test_ethernet_is_the_fabric_beside_gpus_and_otherwise_for_management(with_nics):
    ethernet = "linkLayer: Ethernet"
    node = await with_nics(f"{{{ethernet}}}", f"{{{ethernet}, gpu: 0}}", f"{{{ethernet}, gpu: 1, rateGbps: 25}}")
    roles = [nic.status.role for nic in (await node.api.nics.list()).items]
    assert roles == ["Management", "Fabric", "Management"]
    for nic in node.server.nics:
        await node.server.set_nic(nic, state="Down")
    assert await node.problems() == {"mlx5_1": ["NicDown"]}


async def test_a_node_with_no_rdma_has_no_nics_and_no_check(start):
    node = await start(profile="a100-mig")
    assert (await node.api.nics.list()).items == []
    assert not [each for each in (await node.api.gpu_nodes.get("fake-node")).status.conditions if "Nic" in each.type]


async def test_device_ctl_shows_the_port_and_selects_what_it_degrades(node):
    await node.after(state="Down")
    for kind, name in (("nics", FIRST), ("gpus", node.server.gpus[0]), ("gpunodes", "fake-node")):
        (row,) = (await node.ctl("get", kind, "--degraded", "--no-headers")).splitlines()
        assert name in row
    assert "mlx5_0 (0000:19:00.0) is down (Polling)" in await node.ctl("describe", "gpu", "0")
    async with node.server.kubelet():
        assert "mlx5_0 (0000:19:00.0) is down" in await node.ctl("doctor")
    assert [each.reason for each in (await node.api.events.list()).items][:3] == ["NicDown", "NicDown", "BadPorts"]


async def test_the_fakes_controls_name_what_they_do_not_know(node):
    with pytest.raises(ValueError, match="this node has mlx5_0, mlx5_1, mlx5_2"):
        await node.server.set_nic("eth0", state="Down")
    with pytest.raises(ValueError, match="no field or counter"):
        await node.server.set_nic("mlx5_0", speed=1)
    with pytest.raises(ValueError, match="state"):
        await node.server.set_nic("mlx5_0", state="down")
