import asyncio
import contextlib

import pytest
from kubernetes.aio.client import ApiException, CoreV1Api

from deviceapi.errors import Conflict, Forbidden, Invalid, Unavailable
from deviceapi.v1alpha1 import Gpu
from deviceapi_client import Controller, InformerFactory, Manager, TerminalError
from deviceapi_client.cluster import connect
from deviceapi_fake import FakeClientset, FakeClock, FakeCluster, FakeServer, expect_crashes
from tests.support.helpers import until
from tests.support.processes import run


def crash(*_):
    raise KeyError("slip")


async def crash_later(*_):
    crash()


async def do_nothing(_):
    pass


@pytest.fixture
async def clientset():
    async with FakeClientset(gpus=1, clock=FakeClock(frozen=True)) as clientset:
        yield clientset


@pytest.fixture
async def informer(clientset):
    async with InformerFactory(clientset) as informers:
        yield informers.device_v1alpha1.gpus


@pytest.mark.parametrize(
    ("named", "make"),
    [
        ("crash_later, on GPU-", lambda informer: Controller(crash_later, informer)),
        ("a predicate of do_nothing", lambda informer: Controller(do_nothing, informer, predicates=[crash])),
        ("the key function of do_nothing", lambda informer: Controller(do_nothing, informer, keys=crash)),
        ("the handler crash,", lambda informer: contextlib.nullcontext(informer.add_event_handler(on_add=crash))),
        ("the indexer 'pod'", lambda informer: contextlib.nullcontext(informer.add_indexer("pod", crash))),
    ],
)
async def test_settle_raises_a_crash_once_with_its_cause(clientset, informer, named, make):
    async with make(informer):
        with pytest.raises(AssertionError, match=named) as raised:
            await clientset.server.settle()
        await clientset.server.settle()
    assert isinstance(raised.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("not a Result or None", lambda informer: Controller(lambda _: asyncio.sleep(0, True), informer)),
        ("plain function", lambda informer: Controller(lambda _: None, informer)),
        ("must be a list of keys", lambda informer: Controller(do_nothing, informer, keys=lambda gpu: gpu.key)),
    ],
)
async def test_a_function_that_returns_the_wrong_thing_has_crashed(clientset, informer, message, make):
    async with make(informer):
        with pytest.raises(AssertionError, match=message):
            await clientset.server.settle()


@pytest.mark.parametrize("on_a_cluster", [False, True])
async def test_a_timers_crash_fails_the_block_of_a_test_that_never_settles(on_a_cluster):
    manager = Manager("agent", cluster=on_a_cluster)
    manager.every(60)(crash_later)

    async def test():
        async with FakeCluster(nodes=1, gpus=1) if on_a_cluster else FakeServer(gpus=1), manager:
            await until(lambda: any(each.reconciles for each in manager.clientset.statistics().controllers))

    with pytest.raises(AssertionError, match="crash_later, on its run every 60 s, crashed with KeyError"):
        await test()


async def test_a_crash_does_not_replace_a_cancellation():
    async def test():
        async with FakeClientset(gpus=1) as clientset, InformerFactory(clientset) as informers:
            await informers.device_v1alpha1.gpus.add_event_handler(on_add=crash).wait_for_sync()
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    task = asyncio.create_task(test())
    await asyncio.wait([task])
    assert task.cancelled()


def caused_by(cause):
    error = RuntimeError("no ticket")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_a_crash"),
    [
        (Conflict("stale"), False),
        (TerminalError("hopeless"), False),
        (caused_by(Unavailable("down")), False),
        (ExceptionGroup("", [Conflict("stale")]), False),
        (ExceptionGroup("", [Conflict("stale"), KeyError()]), True),
        (Invalid("bad type"), True),
        (Forbidden("no right"), True),
    ],
)
async def test_only_what_a_retry_cannot_cure_is_a_crash(clientset, informer, error, is_a_crash):
    async def fail(_):
        raise error

    async with Controller(fail, informer) as controller:
        with pytest.raises(AssertionError, match="crashed") if is_a_crash else contextlib.nullcontext():
            await clientset.server.settle()
    assert sum(controller.statistics().reconciles.values()) == 1


async def test_failures_that_the_test_causes_are_no_crashes(clientset, informer):
    def refuse(_):
        raise Invalid("by a reactor")

    async def read(key):
        await clientset.device_v1alpha1.gpus.get(key)

    clientset.server.fail_calls("get", Forbidden("by a control"))
    async with Controller(read, informer) as controller:
        await clientset.server.settle()
        await clientset.server.stop()
        controller.enqueue("any")
        await clientset.server.settle()
        clientset.add_reactor("get", refuse)
        controller.enqueue("other")
        await clientset.server.settle()
    assert controller.statistics().reconciles == {"error": 3}


async def test_a_handler_has_crashed_on_any_error_since_nothing_retries_it(clientset, informer):
    def lose_the_change(_):
        raise Conflict("stale")

    informer.add_event_handler(on_add=lose_the_change)
    with pytest.raises(AssertionError, match="Conflict"):
        await clientset.server.settle()


async def test_the_kubernetes_packages_conflicts_and_outages_are_no_crashes(caplog):
    manager, statuses = Manager("agent", cluster=True), []

    @manager.reconciler(Gpu)
    async def label(gpu):
        try:
            await CoreV1Api(api).patch_node("node-0", {"metadata": {"resourceVersion": "99999", "labels": {"a": "b"}}})
        except Exception as error:
            statuses.append(error.status)
            raise

    async with FakeCluster(nodes=1, gpus=1) as cluster, connect(cluster.kubeconfig) as api, manager:
        await until(lambda: 409 in statuses)
        assert "label failed" not in caplog.text
        for status in (503, 403):
            with cluster.api_failing(status):
                await until(lambda: status in statuses)  # noqa: B023


@pytest.mark.parametrize(
    ("error", "is_a_crash"),
    [
        (ApiException(500, "a bug"), True),
        (ApiException(503, "no test caused it"), True),
        (ApiException(500, "the pod has more than one PodDisruptionBudget"), False),
        (AssertionError("impossible"), True),
    ],
)
async def test_a_failed_assertion_and_a_5xx_that_no_test_caused_are_crashes(clientset, informer, error, is_a_crash):
    async def fail(_):
        raise error from (Conflict("stale") if isinstance(error, AssertionError) else None)

    with expect_crashes(type(error)) if is_a_crash else contextlib.nullcontext():
        async with Controller(fail, informer):
            await clientset.server.settle()


async def test_an_error_in_the_fake_cluster_itself_is_a_crash():
    async with FakeCluster(nodes=1, gpus=1) as cluster, connect() as api:
        with pytest.raises(ApiException, match="500"):
            await CoreV1Api(api).patch_node("node-0", {"metadata": 1})
        with pytest.raises(AssertionError, match="the fake cluster, on PATCH /api/v1/nodes/node-0, crashed"):
            await cluster.settle()


async def test_an_expected_crash_is_collected_and_any_other_still_fails(clientset, informer):
    with expect_crashes(KeyError) as crashes:
        informer.add_event_handler(on_add=crash)
        await clientset.server.settle()
        informer.add_event_handler(on_add=lambda _: 1 / 0)
        with pytest.raises(AssertionError, match="ZeroDivisionError"):
            await clientset.server.settle()
    assert [error.args for error in crashes] == [("slip",)]


def test_expecting_a_crash_that_never_comes_fails():
    with pytest.raises(AssertionError, match="nothing crashed"), expect_crashes():
        pass


WITH_FIXTURES = """
import asyncio
import pytest
from deviceapi_client import InformerFactory


@pytest.mark.asyncio
async def test_crashes(device_clientset):
    async with InformerFactory(device_clientset) as informers:
        await informers.device_v1alpha1.gpus.add_event_handler(on_add=lambda gpu: gpu.typo).wait_for_sync()


@pytest.mark.asyncio
async def test_the_next(device_server):
    await device_server.settle()
"""


def test_with_fixtures_a_crash_fails_its_own_test_alone(tmp_path):
    (tmp_path / "test_sample.py").write_text(WITH_FIXTURES)
    output = run("pytest", "-q", cwd=tmp_path).stdout
    assert "1 failed, 1 passed in" in output
    assert "no attribute 'typo'" in output
