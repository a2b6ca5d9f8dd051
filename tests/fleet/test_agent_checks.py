"""The agent's own problems show in the cluster."""

import signal
from http import HTTPStatus

import pytest

from deviceapi.internal.cluster.config_switch import Switch
from deviceapi_fake import FakeCluster
from deviceapi_fake._cluster_store import Key, Refusal
from tests.support.commands import call_ctl

NODE = Key("nodes", "", "node-0")


class Cluster(FakeCluster):
    def __init__(self, **agent_options):
        super().__init__(nodes=1, gpus=1)
        self.store = self._api.store
        self.refused = None
        """The plural and the subresource whose writes are forbidden."""
        self._agent_options = agent_options
        answer = self._api._answer  # noqa: SLF001

        async def answer_or_refuse(request, key, part):
            if request.method != "GET" and (key.plural, part) == self.refused:
                raise Refusal(HTTPStatus.FORBIDDEN, "Forbidden", "a policy denies it")
            return await answer(request, key, part)

        self._api._answer = answer_or_refuse  # noqa: SLF001

    def _new_agent(self, node):
        return super()._new_agent(node, **self._agent_options)

    async def pass_time(self, seconds):
        for _ in range(seconds // 30):
            await self.settle()
            self.clock.advance(30)
        await self.settle()

    def event_reasons(self):
        return [each["reason"] for key, each in self.store.objects.items() if key.plural == "events"]

    async def doctor(self):
        return await call_ctl("--cluster", "doctor", KUBECONFIG=self.kubeconfig)


@pytest.fixture
async def cluster(loop_errors):
    async with Cluster(labels=True) as cluster, cluster.nodes["node-0"].kubelet():
        await cluster.pass_time(30)
        yield cluster


async def test_a_refused_write_fails_doctor_for_as_long_as_it_lasts(cluster):
    cluster.refused = "nodes", ""
    cluster.store.patch(NODE, {"metadata": {"labels": {"nvidia.com/gpu.count": None}}}, of_status=False)
    await cluster.pass_time(60)
    done = await cluster.doctor()
    assert "AgentReady: the agent cannot label the Node" in done.stdout
    assert done.returncode == 1
    cluster.refused = None
    await cluster.pass_time(60)
    assert (await cluster.doctor()).returncode == 0


async def test_a_node_that_is_silent_for_refused_mirrors_says_why(cluster, node):
    cluster.refused = "gpus", "status"
    await node.inject_xid(0, 79)
    await cluster.pass_time(210)
    report = (await cluster.doctor()).stdout
    assert "is silent" in report
    assert "the agent cannot mirror the node" in report
    assert cluster.event_reasons().count("AgentFailing") == 1


async def test_an_outage_is_not_reported_once_it_is_over(cluster):
    with cluster.api_failing():
        await cluster.pass_time(120)
    await cluster.pass_time(60)
    assert "AgentFailing" not in cluster.event_reasons()


async def test_labels_that_another_program_has_set_are_a_warning(cluster):
    cluster.store.patch(NODE, {"metadata": {"labels": {"nvidia.com/gpu.count": "9"}}}, of_status=False)
    await cluster.settle()
    done = await cluster.doctor()
    assert done.stdout.split()[:3] == ["warn", "node-0", "LabelsReady:"]
    assert done.returncode == 0


async def test_a_label_that_names_no_config_fails_doctor(folder):
    (configs := folder / "configs").mkdir()
    (configs / "default").write_text("version: v1")
    switch = Switch(configs, folder / "config", "default", [], False, signal.SIGHUP, "")
    async with Cluster(config=(switch, "config")) as cluster, cluster.nodes["node-0"].kubelet():
        cluster.store.patch(NODE, {"metadata": {"labels": {"config": "typo"}}}, of_status=False)
        await cluster.settle()
        done = await cluster.doctor()
    assert "ConfigSwitchReady" in done.stdout
    assert "typo" in done.stdout
    assert done.returncode == 1
