"""The checks of a GPU's vitals, on a clock that the test moves."""

import contextlib

import pytest

from deviceapi import errors
from deviceapi.conditions import find_condition
from deviceapi.health import findings
from deviceapi_fake import FakeClock, FakeServer
from tests.support.commands import call_ctl
from tests.support.helpers import condition, ready, statistic, unhealthy

pytestmark = pytest.mark.usefixtures("loop_errors")
DEGRADED = "device.nvidia.com/Degraded"


class Node:
    """Its first GPU is the one that the test is about."""

    def __init__(self, server, clientset, config):
        self.server, self.gpus, self.config = server, clientset.device_v1alpha1.gpus, config
        self.name = server.gpus[0]

    async def verdict(self):
        gpu = await self.gpus.get(self.name)
        if gpu.status.faults:
            return "fail", ready(gpu).reason, gpu.status.recommended_action
        assert ready(gpu).status == "True"
        assert gpu.status.recommended_action == ""
        degraded = find_condition(gpu, DEGRADED)
        return degraded and ("warn", degraded.reason, degraded.recommended_action)

    async def after(self, seconds=0, **vitals):
        await self.server.set_vitals(0, **vitals)
        await self.server.run_for(seconds)
        return await self.verdict()

    async def reconfigure(self, checks):
        self.config.write_text(f"health: {{checks: {{{checks}}}}}")
        await self.server.reload()


@pytest.fixture
async def start(tmp_path):
    async def start(checks="", *flags, profile="h100"):
        (config := tmp_path / "config.yaml").write_text(f"health: {{checks: {{{checks}}}}}")
        count = 2 if isinstance(profile, str) else None
        server = FakeServer(
            f"--config-file={config}", *flags, gpus=count, profile=profile, clock=FakeClock(frozen=True)
        )
        await stack.enter_async_context(server)
        node = Node(server, await stack.enter_async_context(server.clientset()), config)
        await server.settle()
        return node

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("bad", "good", "verdict"),
    [
        ({"remap_failed": True}, {"remap_failed": False}, ("fail", "RemapFailed", "CONTACT_SUPPORT")),
        ({"remap_pending": True}, {"remap_pending": False}, ("warn", "RemapPending", "COMPONENT_RESET")),
        ({"retirement_pending": True}, {"retirement_pending": False}, ("warn", "RemapPending", "COMPONENT_RESET")),
        (
            {"uncorrectable_ecc_errors": 2},
            {"uncorrectable_ecc_errors": 0},
            ("warn", "UncorrectableEcc", "COMPONENT_RESET"),
        ),
        ({"pcie_width": 8}, {"pcie_width": 16}, ("warn", "PcieWidth", "CONTACT_SUPPORT")),
        ({"nvlinks_up": 17}, {"nvlinks_up": 18}, ("warn", "NvlinkDown", "CONTACT_SUPPORT")),
        ({"fabric_state": "Failed"}, {"fabric_state": "Completed"}, ("fail", "Fabric", "CONTACT_SUPPORT")),
        ({"fabric_state": "Failed"}, {"fabric_state": None}, ("fail", "Fabric", "CONTACT_SUPPORT")),
        (
            {"sram_threshold_exceeded": True},
            {"sram_threshold_exceeded": False},
            ("fail", "SramThreshold", "CONTACT_SUPPORT"),
        ),
        (
            {"unrepairable_memory": True},
            {"unrepairable_memory": False},
            ("fail", "UnrepairableMemory", "CONTACT_SUPPORT"),
        ),
    ],
)
async def test_a_check_counts_at_once_and_ends_when_it_passes(start, bad, good, verdict):
    node = await start()
    assert await node.after(**bad) == verdict
    assert ready(await node.gpus.get(node.server.gpus[1])).status == "True"
    assert await node.after(60, **good) is None


@pytest.mark.parametrize(
    ("vitals", "action", "reason"),
    [
        ({"thermal_slowdown": True}, "warn", "Slowdown"),
        ({"power_brake_slowdown": True}, "warn", "Slowdown"),
        ({"fabric_state": "InProgress"}, "fail", "Fabric"),
    ],
)
async def test_slowdown_and_an_unfinished_registration_count_after_five_minutes(start, vitals, action, reason):
    node = await start()
    assert await node.after(299, **vitals) is None
    assert await node.after(1) == (action, reason, "CONTACT_SUPPORT")


async def test_one_line_of_config_takes_a_hot_gpu_out_and_a_flapping_reading_makes_one_transition(start):
    node = await start("slowdown: {action: fail, for: 1m, clearAfter: 30s}")
    async with node.server.kubelet() as kubelet:
        for is_hot in (True, False, True, False):
            assert await node.after(20, thermal_slowdown=is_hot) is None
        assert await node.after(60, thermal_slowdown=True) == ("fail", "Slowdown", "CONTACT_SUPPORT")
        for is_hot in (False, True, False, True, False):
            await node.after(20, thermal_slowdown=is_hot)
            assert unhealthy(kubelet) == [node.name]
        assert await node.after(10) is None
        assert [each[node.name] for each in kubelet.device_lists["nvidia.com/gpu"]] == [
            *("Healthy", "Unhealthy", "Healthy")
        ]
    assert [event.reason for event in await node.gpus.events(node.name)] == ["Slowdown", "Recovered"]


async def test_neither_a_restart_nor_setting_the_time_moves_a_checks_deadline(start):
    node = await start("slowdown: {for: 1m}")
    assert await node.after(40, thermal_slowdown=True) is None
    node.server.clock.set(node.server.clock.now().replace(year=2000))
    await node.server.restart()
    assert await node.after(19) is None
    assert await node.after(1)


async def test_a_failed_check_outlasts_a_clear_a_reset_and_a_reboot(start):
    node = await start()
    failed = await node.after(remap_failed=True)
    with pytest.raises(errors.FailedPrecondition, match="could not be remapped"):
        await node.gpus.clear_fault(node.name)
    async with node.gpus.released(node.name, force=True) as release:
        await node.server.reset_gpu(0)
        release.report_reset()
    assert await node.after() == failed
    await node.server.reboot()
    assert await node.after() == failed
    assert "Recovered" not in [event.reason for event in await node.gpus.events(node.name)]


async def test_a_reset_cures_a_pending_remap_with_no_wait(start):
    node = await start("remapPending: {action: fail, clearAfter: 1h}")
    assert await node.after(remap_pending=True) == ("fail", "RemapPending", "COMPONENT_RESET")
    async with node.gpus.released(node.name, force=True) as release:
        await node.server.reset_gpu(0)
        release.report_reset()
    assert ready(release.gpu).status == "True"
    last = (await node.gpus.events(node.name))[-1]
    assert last.reason == "Recovered"
    assert last.writer == "device-apiserver"


async def test_a_vital_that_can_no_longer_be_read_ends_nothing(start):
    node = await start()
    failed = await node.after(remap_failed=True)
    assert await node.after(60, remap_failed=None) == failed
    assert (await node.gpus.get(node.name)).status.vitals.remap_failed is None
    with pytest.raises(errors.FailedPrecondition, match="remapFailed cannot tell"):
        await node.gpus.clear_fault(node.name)


async def test_time_in_which_nobody_could_tell_does_not_count(start):
    node = await start("slowdown: {for: 30s}")
    await node.after(20, thermal_slowdown=True)
    await node.after(20, thermal_slowdown=None)
    assert await node.after(20, thermal_slowdown=True) is None
    await node.server.stop()
    node.server.clock.advance(60)
    await node.server.start()
    assert await node.after(29) is None
    assert await node.after(1)


async def test_queries_that_go_on_failing_are_a_warning(start):
    node = await start()
    assert await node.after(119, unreadable=["remapped rows"]) is None
    assert await node.after(1) == ("warn", "VitalsUnreadable", "CONTACT_SUPPORT")


async def test_links_are_compared_with_their_best_across_a_reboot_until_the_check_is_turned_off(start):
    node = await start()
    await node.server.stop()
    await node.server.set_vitals(0, pcie_width=4)
    await node.server.start()
    await node.server.reboot()
    assert await node.after() == ("warn", "PcieWidth", "CONTACT_SUPPORT")
    await node.reconfigure("pcieWidth: {action: off}")
    await node.reconfigure("")
    assert await node.after() is None
    assert (await node.gpus.get(node.name)).status.vitals.best_pcie_width == 4


async def test_a_gpu_in_mig_mode_is_not_judged_on_nvlink(start):
    node = await start("fabric: {for: 0s}")
    await node.server.set_mig_devices(0, ["3g.40gb"])
    assert await node.after(nvlinks_up=0, fabric_state="NotStarted") is None


async def test_with_all_health_checks_disabled_only_a_check_that_the_file_names_fails(start):
    node = await start("", "--disable-healthchecks=all")
    assert await node.after(remap_failed=True) == ("warn", "RemapFailed", "CONTACT_SUPPORT")
    await node.reconfigure("remapFailed: {action: fail}")
    assert await node.after() == ("fail", "RemapFailed", "CONTACT_SUPPORT")


async def test_a_degraded_gpu_is_preferred_last(start):
    node = await start()
    async with node.server.kubelet() as kubelet:
        await node.after(remap_pending=True)
        admitted = [(await kubelet.admit(pod, 1)).device_ids["nvidia.com/gpu"] for pod in ("first", "second")]
    assert admitted == [[node.server.gpus[1]], [node.name]]


async def test_a_failed_check_outranks_an_xid_and_a_warning_does_not(start):
    node = await start()
    await node.server.inject_xid(0, 48)
    assert await node.after(pcie_width=8) == ("fail", "XidError", "COMPONENT_RESET")
    assert (await node.after(remap_failed=True))[2] == "CONTACT_SUPPORT"


async def test_readings_are_given_and_never_stored(start):
    node = await start()
    await node.gpus.set_condition(node.name, condition("Note", True))
    await node.after(40)  # By then a check has told of the absent kubelet.
    version = (await node.gpus.list()).metadata.resource_version
    await node.after(130, temperature_celsius=88, power_watts=650.5, pcie_replays=3, utilization_percent=None)
    readings = await node.gpus.readings(node.name)
    assert readings.temperature_celsius == 88
    assert readings.power_watts == 650.5
    assert readings.utilization_percent is None
    assert (await node.gpus.list()).metadata.resource_version == version
    assert statistic(node.server, "gpu_vital", "fake-node", node.name, "pcie_width") == 16


async def test_readings_do_not_open_a_released_driver(start):
    node = await start()
    async with node.gpus.released(node.name, force=True):
        with pytest.raises(errors.Unavailable, match="released"):
            await node.gpus.readings(node.server.gpus[1])
        assert not node.server.driver_is_open


@pytest.mark.parametrize(
    ("checks", "cause"),
    [
        ("slowdown: {action: evict}", "health.checks.slowdown.action"),
        ("slowdown: {for: soon}", "health.checks.slowdown.for"),
        ("slowdown: {clearAfter: -1}", "health.checks.slowdown.clearAfter"),
        ("slowdown: fail", "health.checks.slowdown must be a mapping.*action: off"),
    ],
)
async def test_a_wrong_rule_is_named(start, checks, cause):
    with pytest.raises(ValueError, match=cause):
        await start(checks)


@pytest.mark.parametrize(
    ("problem", "action", "reason"),
    [
        ("RouteUnhealthy", "fail", "FabricHealth"),
        ("IncorrectConfiguration", "fail", "FabricHealth"),
        ("DegradedBandwidth", "warn", "FabricDegraded"),
    ],
)
async def test_the_fabrics_health_mask_counts_after_a_minute_and_stops_no_job(start, problem, action, reason):
    node = await start()
    assert await node.after(59, fabric_problems=[problem]) is None
    assert await node.after(1) == (action, reason, "CONTACT_SUPPORT")
    assert not any(finding.affects_running_pods for finding in findings(await node.gpus.get(node.name)))
    assert await node.after(60, fabric_problems=[]) is None


async def test_a_gpu_that_is_registered_on_demand_stays_in_service_unless_that_fails(start):
    node = await start()
    assert await node.after(310, fabric_state="InProgress", fabric_on_demand=True) is None
    assert await node.after(fabric_state="Failed") == ("fail", "Fabric", "CONTACT_SUPPORT")


async def test_with_all_xid_checks_off_an_unfinished_registration_only_warns_and_still_waits(start):
    node = await start("", "--disable-healthchecks=all")
    assert await node.after(fabric_state="InProgress") is None
    assert await node.after(300) == ("warn", "Fabric", "CONTACT_SUPPORT")


def two_gpus(folder, first, second="{product: NVIDIA H100 PCIe, vitals: {nvlinks_up: 12}}"):
    (folder / "node.yaml").write_text(f"gpus: [{first}, {second}]")
    return folder / "node.yaml"


@pytest.mark.parametrize(
    ("gpu", "is_degraded"),
    [
        ("{product: NVIDIA H100 PCIe, vitals: {nvlinks_up: 0}}", True),
        ("{product: NVIDIA H100 PCIe, vitals: {nvlinks_up: 12, pcie_width: 8}}", True),
        ("{product: NVIDIA H100 PCIe, vitals: {nvlinks_up: 12, pcie_width: 8, max_pcie_width: 8}}", False),
        ("{product: NVIDIA L4, vitals: {nvlinks_up: 0, pcie_width: 8}}", False),
    ],
    ids=["no NVLink", "fewer lanes", "a narrow slot", "another product"],
)
async def test_a_gpu_that_always_had_fewer_links_than_a_like_one_is_degraded(start, folder, gpu, is_degraded):
    node = await start(profile=two_gpus(folder, gpu))
    assert await node.after(310) == (("warn", "FewerLinks", "NONE") if is_degraded else None)


async def test_an_operator_can_accept_fewer_links_and_a_further_loss_still_warns(start, folder):
    node = await start(profile=two_gpus(folder, "{product: NVIDIA H100 PCIe, vitals: {nvlinks_up: 4}}"))
    assert await node.after(310)
    assert (await call_ctl("--target", node.server.target, "accept-links", "0")).returncode == 0
    await node.server.reboot()
    assert await node.after(310) is None
    assert await node.after(nvlinks_up=0) == ("warn", "NvlinkDown", "CONTACT_SUPPORT")


async def test_a_gpu_whose_bridged_peer_is_split_is_not_degraded(start, folder):
    bridged = "{product: NVIDIA A100 80GB PCIe, nvlinks: [1, 1, 1, 1]}"
    node = await start(profile=two_gpus(folder, bridged, "{product: NVIDIA A100 80GB PCIe}"))
    await node.server.set_mig_devices(1, ["3g.20gb"])
    assert await node.after(310, nvlinks_up=0) is None
    await node.server.set_mig_devices(1, [])
    assert await node.after() == ("warn", "NvlinkDown", "CONTACT_SUPPORT")


async def test_a_warning_that_is_ending_does_not_become_a_fault_under_a_new_rule(start):
    node = await start("fabric: {action: warn}")
    assert await node.after(fabric_state="Failed")
    await node.after(fabric_state="Completed")
    await node.reconfigure("")
    assert await node.after() is None
