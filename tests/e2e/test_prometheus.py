"""Our dashboard, our alerts and others' queries of dcgm-exporter's metrics, on a real Prometheus. They need no lab."""

import asyncio
import contextlib
import json
import re
import socket

import pytest
import yaml

from deviceapi.internal.fleet import repairs
from deviceapi_fake import FakeServer
from deviceapi_fake._cluster_store import Key
from tests.e2e.lab import CHART
from tests.e2e.prometheus import job, running_prometheus
from tests.support.helpers import condition, until
from tests.support.metrics import ON_ANY_PORT, last_port
from tests.support.repair_cluster import RepairCluster

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

DASHBOARD = json.loads((CHART / "dashboard.json").read_text())
RULES = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]
DCGM = "--dcgm-metrics", "--metrics-holder-names"
MIG = {"profile": "a100-mig", "gpus": 1}


def server_labels(node):
    return {"namespace": "gpus", "pod": f"server-{node}", "container": "nvidia-device-plugin", "endpoint": "metrics"}


AGENT_LABELS = {"namespace": "gpus", "container": "device-agent", "endpoint": "repair-metrics"}


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_node(stack, caplog):
    """Returns a server, its kubelet, and the target that a PodMonitor would make of it."""
    caplog.set_level("INFO")

    async def start(name, *flags, gpus=2, **options):
        server = FakeServer(ON_ANY_PORT, f"--node-name={name}", *flags, gpus=gpus, **options)
        await stack.enter_async_context(server)
        return server, await stack.enter_async_context(server.kubelet()), {last_port(caplog.text): server_labels(name)}

    return start


async def start_agent(stack, processes):
    """Returns a cluster whose one agent is a program with repair on, and that agent's port."""
    cluster = await stack.enter_async_context(RepairCluster())
    await cluster.stop_agent("node-0", gracefully=False)
    agent = processes.start(
        "device-agent",
        *("--node-name=node-0", "--namespace=gpus", f"--kubeconfig={cluster.kubeconfig}", ON_ANY_PORT),
        *(f"--target={cluster.nodes['node-0'].target}", "--repair", f"--reboot-sentinel={cluster.sentinel()}"),
        f"--host-proc={processes.folder}",
    )
    await agent.logs("has started")
    return cluster, last_port(agent.log)


def keep_closed(stack, port):
    """Holds a stopped program's port, so that Prometheus cannot reach another program there."""
    placeholder = stack.enter_context(socket.socket())
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind(("127.0.0.1", port))


async def until_all_are_scraped(prometheus, count):
    async def all_are_up():
        return await prometheus.values("up") == [1] * count

    await until(all_are_up, timeout=60)


async def show(prometheus, node=".+"):
    """Returns each panel's series by its title, with the variables filled in as Grafana would."""
    shown = {}
    for panel in DASHBOARD["panels"]:
        (target,) = panel["targets"]
        expression = target["expr"].replace("$node", node).replace("$__range", "1h").replace("$__rate_interval", "5m")
        assert "$" not in expression
        shown[panel["title"]] = await prometheus.query(expression)
    return shown


def column(series, label):
    return sorted(labels[label] for labels, _ in series)


def figures(shown):
    stats = (panel["title"] for panel in DASHBOARD["panels"] if panel["type"] == "stat")
    return {title: value for title in stats for _, value in shown[title]}


async def active_alerts(prometheus):
    """An alert is active while it waits out its `for`, too."""
    return (await prometheus.get("alerts"))["alerts"]


async def break_a_node(server):
    await server.inject_xid(0, 119)
    await server.set_vitals(1, remap_pending=True, correctable_ecc_errors=7, clock_reasons=["HardwareThermal"])
    await server.set_nic("mlx5_0", state="Down")
    await server.remove_device_node("/dev/gdrdrv")
    await server.write_kernel_log("nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 26001, Non-fatal, SOE reset")
    async with server.clientset() as clientset:
        gpus = clientset.device_v1alpha1.gpus
        await gpus.set_condition(server.gpus[0], condition(repairs.PROGRESS, True, reason=repairs.NEEDS_PERSON))
        for type in ("BurnInSlow", "BurnInSuspected"):
            await gpus.set_condition(server.gpus[2], condition(f"device.nvidia.com/{type}", True))
    await server.run_for(120)


async def test_every_alert_and_panel_is_quiet_on_a_healthy_fleet_and_shows_its_first_fault(
    stack, start_node, processes, tmp_path
):
    broken, _, broken_target = await start_node("broken", "--gdrcopy-enabled", gpus=4)
    split, _, split_target = await start_node("split", "--mig-strategy=mixed", **MIG)
    held, _, held_target = await start_node("held", gpus=1)
    gone, _, gone_target = await start_node("gone")
    cluster, agent_port = await start_agent(stack, processes)
    targets = broken_target | split_target | held_target | gone_target | {agent_port: AGENT_LABELS | {"pod": "agent"}}
    running = running_prometheus(tmp_path, [job("gpus", targets)], [CHART / "alerts.yaml"])
    prometheus = await stack.enter_async_context(running)
    await until_all_are_scraped(prometheus, len(targets))

    for rule in RULES:
        assert await prometheus.query(rule["expr"]) == [], rule["alert"]
    quiet = dict.fromkeys(figures(await show(prometheus)), 0)
    assert len(quiet) == 8
    assert figures(await show(prometheus)) == quiet | {"GPUs": 8, "In service": 1}
    (menu,) = (each["query"] for each in DASHBOARD["templating"]["list"] if each["name"] == "node")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", menu).groups()
    assert await prometheus.label_values(metric, label) == ["broken", "gone", "held", "split"]

    await break_a_node(broken)
    await split.inject_xid(0, 95, mig=0)
    async with held.clientset() as clientset:
        nodes = clientset.device_v1alpha1.gpu_nodes
        await nodes.set_condition("held", condition("OperatorReady", False, reason="Maintenance"))
    await gone.stop()
    keep_closed(stack, *gone_target)
    stops = {repairs.PAUSED: "an upgrade", repairs.TRIPPED: "too many repairs"}
    cluster.store.patch(Key("leases", "gpus", repairs.BRAKE), {"metadata": {"annotations": stops}}, of_status=False)

    async def all_but_one_are_active():
        names = {alert["labels"]["alertname"] for alert in await active_alerts(prometheus)}
        return names == {rule["alert"] for rule in RULES} - {"GpuRepairAgentDown"}

    async def every_panel_has_data():
        shown = await show(prometheus)
        return all(shown.values()) and "held" in column(shown["GPUs out of service"], "node")

    await until(all_but_one_are_active)
    await until(every_panel_has_data)
    shown = await show(prometheus)
    alerts = await active_alerts(prometheus)
    summaries = [alert["annotations"]["summary"] for alert in alerts]
    assert f"{broken.gpus[0]} on broken is out of service: XidError" in summaries
    assert "gone had a server within the last day, and has none now" in summaries
    assert [summary for summary in summaries if re.search(r"^ |  | $|[ /]/|<no value>", summary)] == []
    assert [alert for alert in alerts if alert["labels"].get("node") == "held"] == []

    assert figures(shown) == {
        "GPUs": 6,
        "In service": pytest.approx(4 / 6),
        "Out of service": 2,
        "Degraded": len(shown["Degraded GPUs"]),
        "Need a person": 1,
        "Cordoned nodes": 1,
        "Silent nodes": 1,
        "Repair stopped": 1,
    }
    assert column(shown["GPUs out of service"], "node") == ["broken", "held"]
    assert broken.gpus[1] in column(shown["Degraded GPUs"], "uuid")
    assert column(shown["Xids a minute, by code"], "xid") == ["119", "95"]
    assert column(shown["GPUs with the most Xids"], "serial") == ["1650000000000"] * 2
    assert [labels for labels, rate in shown["NVSwitch errors a minute"] if rate] == [{"fatal": "false"}]
    assert column(shown["Network ports with a problem"], "device") == ["mlx5_0"]
    assert figures(await show(prometheus, "(held|split)"))["GPUs"] == 2
    for panel in DASHBOARD["panels"]:
        labels, _ = shown[panel["title"]][0]
        columns = {name for each in panel.get("transformations", ()) for name in each["options"]["indexByName"]}
        legend = re.findall(r"{{(\w+)}}", panel["targets"][0].get("legendFormat", ""))
        assert {*columns, *legend} - {"Value"} == labels.keys(), panel["title"]

    await asyncio.to_thread(processes.close)
    keep_closed(stack, agent_port)

    async def the_agent_is_missed():
        return "GpuRepairAgentDown" in {alert["labels"]["alertname"] for alert in await active_alerts(prometheus)}

    await until(the_agent_is_missed)


async def test_queries_that_were_written_for_dcgm_exporter_get_their_answers(stack, start_node, tmp_path):
    whole, kubelet, whole_target = await start_node("whole", *DCGM)
    _, _, split_target = await start_node("split", *DCGM, "--mig-strategy=mixed", **MIG)
    _, honored_kubelet, honored_target = await start_node("honored", *DCGM)
    await kubelet.admit("trainer", namespace="ml", device_ids=[whole.gpus[1]])
    await honored_kubelet.admit("server", namespace="web")
    busy = {"temperature_celsius": 70, "power_watts": 500, "sm_clock_mhz": 1980, "utilization_percent": 80}
    await whole.set_vitals(1, memory_used_bytes=2**30, **busy)
    jobs = [job("gpus", whole_target | split_target), job("honored", honored_target, honor_labels=True)]
    prometheus = await stack.enter_async_context(running_prometheus(tmp_path, jobs, []))
    await until_all_are_scraped(prometheus, 3)

    # Grafana's dashboard 12239 fills two menus, and then has eight panels.
    instance, *_ = instances = [f"127.0.0.1:{port}" for port in whole_target | split_target | honored_target]
    assert await prometheus.label_values("DCGM_FI_DEV_GPU_TEMP", "instance") == sorted(instances)
    assert await prometheus.label_values("DCGM_FI_DEV_GPU_TEMP", "gpu") == ["0", "1"]
    chosen = f'{{instance=~"{instance}", gpu=~"(0|1)"}}'
    for query, values in (
        (f"DCGM_FI_DEV_GPU_TEMP{chosen}", [32, 70]),
        (f"avg(DCGM_FI_DEV_GPU_TEMP{chosen})", [51]),
        (f"DCGM_FI_DEV_POWER_USAGE{chosen}", [70, 500]),
        (f"sum(DCGM_FI_DEV_POWER_USAGE{chosen})", [570]),
        (f"DCGM_FI_DEV_SM_CLOCK{chosen} * 1e6", [345e6, 1980e6]),
        (f"DCGM_FI_DEV_GPU_UTIL{chosen}", [0, 80]),
        (f"DCGM_FI_DEV_FB_USED{chosen}", [0, 1024]),
        (f"DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{chosen}", [0, 0.4]),
    ):
        assert await prometheus.values(query) == values, query
    assert column(await prometheus.query(f"DCGM_FI_DEV_GPU_TEMP{chosen}"), "hostname") == ["whole"] * 2

    # Dashboards of MIG group by instance, and autoscalers by pod, under either of its labels.
    by_instance = 'sum by (Hostname, gpu, GPU_I_PROFILE, GPU_I_ID) (DCGM_FI_DEV_FB_FREE{GPU_I_PROFILE="1g.5gb"})'
    assert await prometheus.values(by_instance) == [5120] * 7
    by_pod = 'avg by (exported_namespace, exported_pod) (DCGM_FI_DEV_GPU_UTIL{exported_pod!=""})'
    assert await prometheus.query(by_pod) == [({"exported_namespace": "ml", "exported_pod": "trainer"}, 80)]
    honored = 'avg by (namespace, pod) (DCGM_FI_PROF_GR_ENGINE_ACTIVE{job="honored", container!=""})'
    assert await prometheus.query(honored) == [({"namespace": "web", "pod": "server"}, 0)]
    (energy,) = (await prometheus.get("metadata", metric="DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION")).values()
    assert energy[0]["type"] == "counter"
