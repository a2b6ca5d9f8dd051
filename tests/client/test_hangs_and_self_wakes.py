import asyncio
import itertools
import logging

import pytest
from kubernetes.aio.client import CoreV1Api, V1Node
from prometheus_client import CollectorRegistry

from deviceapi.clock import Clock
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Controller, InformerFactory, Manager, Result
from deviceapi_client.cluster import ClusterInformer
from deviceapi_client.metrics import instrument
from deviceapi_fake import FakeClientset, FakeCluster
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import condition, create_in_cluster, plain_gpu, until

pytestmark = pytest.mark.usefixtures("loop_errors")

STREAK = 8
counter = map(str, itertools.count())


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr("deviceapi_client._controllers.self_wakes.MAX_STREAK", STREAK)


@pytest.fixture
async def clientset():
    async with FakeClientset(objects=[plain_gpu("a")], gpus=0) as clientset:
        yield clientset


@pytest.fixture
def gpus(clientset):
    return clientset.device_v1alpha1.gpus


@pytest.fixture
async def informer(clientset):
    async with InformerFactory(clientset) as informers:
        yield informers.informer_for(Gpu, field_selector="metadata.name=a")


@pytest.fixture
def metric(clientset):
    registry = CollectorRegistry()
    instrument(clientset, registry)
    return lambda name: registry.get_sample_value(f"device_api_client_{name}", {"controller": "guard"})


def warnings_in(caplog):
    return [
        each.message for each in caplog.records if (each.name, each.levelno) == ("deviceapi_client", logging.WARNING)
    ]


def runs_of(controller):
    return sum(controller.statistics().reconciles.values())


def a_new_label():
    return {"metadata": {"labels": {"run": next(counter)}}}


async def test_a_hung_reconcile_is_logged_once_with_where_it_waits(device_server, caplog, monkeypatch):
    monkeypatch.setattr("deviceapi_client._controllers.controller.HUNG_SECONDS", 0.01)
    manager, answered = Manager("agent"), asyncio.Event()
    instrument(manager.clientset, registry := CollectorRegistry())

    def hung():
        return registry.get_sample_value("device_api_client_reconciles_hung", {"controller": "guard"})

    async def open_ticket():
        await answered.wait()

    @manager.reconciler(Gpu, field_selector="status.hardware.index=0")
    async def guard(gpu):
        await open_ticket()

    async with manager:
        await until(hung)
        answered.set()
        await device_server.settle()
        assert hung() == 0
    outer, inner = guard.__code__.co_firstlineno + 2, open_ticket.__code__.co_firstlineno + 1
    (line,) = warnings_in(caplog)
    assert line.startswith(f"guard seems hung on {device_server.gpus[0]}")
    assert f"waits at {__file__}:{outer} in guard > {__file__}:{inner} in open_ticket." in line


@pytest.mark.parametrize("allowance", [{"timeout": 3600}, {"hung_after": 3600}])
async def test_a_reconcile_that_may_take_long_is_not_hung(clientset, informer, caplog, monkeypatch, allowance):
    monkeypatch.setattr("deviceapi_client._controllers.controller.HUNG_SECONDS", 0.01)
    may_end = asyncio.Event()

    async def wait(_):
        await may_end.wait()

    async with Controller(wait, informer, name="patient", **allowance) as patient:
        await until(lambda: patient.statistics().queue.running)
        clientset.clock.advance(7200)
        async with Controller(wait, informer, name="hasty") as hasty:
            await until(lambda: hasty.statistics().hung)
            may_end.set()
    assert [line.split()[0] for line in warnings_in(caplog)] == ["hasty"]


async def test_a_reconcile_that_ignores_its_timeout_is_hung(informer, monkeypatch):
    monkeypatch.setattr("deviceapi_client._controllers.controller.HUNG_SECONDS", 0.01)
    may_end = asyncio.Event()

    async def stubborn(_):
        try:
            await may_end.wait()
        finally:
            await may_end.wait()

    async with Controller(stubborn, informer, timeout=0.01) as controller:
        await until(lambda: controller.statistics().hung)
        may_end.set()


@pytest.mark.parametrize("how", ["write", "two writes", "dependent", "enqueue", "requeue"])
async def test_a_reconcile_that_keeps_waking_itself_is_logged_once(clientset, gpus, informer, metric, caplog, how):
    async def guard(key):
        if how == "enqueue":
            controller.enqueue(key)
        elif how == "dependent":
            await gpus.create(plain_gpu("b"))
            await gpus.delete("b")
        elif how != "requeue":
            await gpus.set_condition(key, condition("Checked", True, message=next(counter)))
        if how == "two writes":
            await gpus.patch(key, a_new_label())
        return Result(requeue_after=0) if how == "requeue" else None

    async with InformerFactory(clientset) as informers:
        controller = Controller(guard, informer, name="guard")
        controller.watch(informers.informer_for(Gpu, field_selector="metadata.name=b"), lambda _: ["a"])
        async with controller:
            await until(lambda: metric("self_wakes_total") > 3)
    (line,) = warnings_in(caplog)
    assert line.startswith("guard keeps waking itself on a")


async def test_a_loop_through_the_kubernetes_package_is_noticed(cluster_api, core, caplog):
    create_in_cluster(cluster_api, Key("nodes", "", "n1"))

    async def guard(key):
        await core.patch_node(key.name, a_new_label())

    async with ClusterInformer(core.list_node) as nodes, Controller(guard, nodes) as controller:
        await until(lambda: controller.statistics().self_wakes)
    assert "its own write to n1" in caplog.text


async def test_a_loop_through_a_managers_kubernetes_client_is_noticed():
    manager = Manager("agent", cluster=True)

    @manager.reconciler(V1Node)
    async def guard(node):
        await CoreV1Api(await manager.api_client()).patch_node(node.metadata.name, a_new_label())

    async with FakeCluster(nodes=1, gpus=1), manager:
        await until(lambda: any(each.self_wakes for each in manager.clientset.statistics().controllers))


async def test_a_loop_through_a_cluster_clientset_is_noticed():
    async with (
        FakeCluster(nodes=1, gpus=1) as cluster,
        cluster.clientset() as fleet,
        InformerFactory(fleet) as informers,
    ):

        async def guard(key):
            await fleet.device_v1alpha1.gpus.set_condition(key, condition("Checked", True, message=next(counter)))

        async with Controller(guard, informers.device_v1alpha1.gpus) as controller:
            await until(lambda: controller.statistics().self_wakes)


@pytest.mark.parametrize("pace", ["flat out", "after each run"])
async def test_an_object_that_others_keep_changing_accuses_nobody(clientset, gpus, informer, caplog, pace):
    async def guard(key):
        await gpus.set_condition(key, condition("Checked", True))

    async def other_writer():
        while True:
            await gpus.patch("a", a_new_label())
            if pace == "after each run":
                await clientset.server.settle()

    async with Controller(guard, informer) as controller, TaskScope() as tasks:
        tasks.spawn(other_writer(), "other writer")
        await until(lambda: runs_of(controller) > 3 * STREAK)
    assert controller.statistics().self_wakes == 0
    assert warnings_in(caplog) == []


async def test_another_writer_in_step_with_the_reconcile_accuses_nobody(cluster_api, core):
    node, has_begun = Key("nodes", "", "n1"), asyncio.Event()
    create_in_cluster(cluster_api, node)

    async def guard(key):
        has_begun.set()
        await core.patch_node(key.name, {"metadata": {"labels": {"checked": "yes"}}})

    async def other_writer():
        """Writes just before the reconcile does, and also when no reconcile comes."""
        while True:
            await Clock().wait(has_begun, 0.03)
            has_begun.clear()
            cluster_api.store.patch(node, a_new_label(), of_status=False)

    async with ClusterInformer(core.list_node) as nodes, Controller(guard, nodes) as controller, TaskScope() as tasks:
        tasks.spawn(other_writer(), "other writer")
        await until(lambda: runs_of(controller) > 2 * STREAK)
    assert controller.statistics().self_wakes == 0


async def test_resyncs_requeues_and_a_few_steps_are_no_loop(clientset, gpus):
    async def guard(key):
        step = min(int(informer.lister.get(key).spec.uuid or 0) + 1, STREAK - 2)
        await gpus.patch(key, {"spec": {"uuid": str(step)}})
        return Result(requeue_after=25)

    async with InformerFactory(clientset, resync_period=1) as informers:
        informer = informers.device_v1alpha1.gpus
        async with Controller(guard, informer) as controller:
            await clientset.server.run_for(30)
    assert runs_of(controller) > 3 * STREAK
    assert controller.statistics().self_wakes == 0
