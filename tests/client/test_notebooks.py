import asyncio
import copy
import pickle

import pytest

from deviceapi.errors import Forbidden, Invalid
from deviceapi.v1alpha1 import Gpu, GpuList
from deviceapi_client import Clientset, Controller, InformerFactory, Manager, close_all
from deviceapi_fake import FakeClientset, FakeCluster, FakeServer
from tests.support.helpers import until

pytestmark = pytest.mark.usefixtures("loop_errors")

# A notebook may run each cell in a task of its own, which has ended by the time of the next cell.
cell = asyncio.create_task


@pytest.mark.parametrize("make_fake", [lambda: FakeServer(gpus=2), lambda: FakeCluster(nodes=2, gpus=1)])
async def test_what_one_cell_opens_others_use_and_close(make_fake):
    before = asyncio.all_tasks()
    fake = await cell(make_fake().open())
    clientset = await cell(fake.clientset().open())
    informers = await cell(InformerFactory(clientset).open())
    informer = informers.device_v1alpha1.gpus
    reconciled = asyncio.Queue()
    controller = await cell(Controller(reconciled.put, informer).open())
    await cell(fake.settle())
    assert reconciled.qsize() == 2
    assert len(await cell(clientset.device_v1alpha1.gpus.list())) == 2
    for opened in (controller, informers, clientset, fake):
        await cell(opened.close())
    await until(lambda: asyncio.all_tasks() == before)


async def test_a_manager_runs_between_cells(device_server):
    manager, reconciled = Manager("agent"), asyncio.Queue()
    manager.reconciler(Gpu)(reconciled.put)
    await cell(manager.open())
    await cell(device_server.settle())
    await cell(manager.close())
    assert reconciled.qsize() == 8


async def test_a_cell_may_be_run_again():
    clientset = FakeClientset(gpus=1)
    for _ in range(2):
        await cell(clientset.open())
        with pytest.raises(RuntimeError, match="already open"):
            await cell(clientset.open())
        assert len(await clientset.device_v1alpha1.gpus.list()) == 1
        await cell(clientset.close())
        await cell(clientset.close())
        with pytest.raises(RuntimeError, match=r"await its open\(\)"):
            await clientset.device_v1alpha1.gpus.list()


async def test_a_manager_replaces_the_one_of_its_name_that_an_earlier_cell_opened(device_server, caplog):
    async with Manager("agent") as in_a_block:
        first, other, second = [await cell(Manager(name).open()) for name in ("agent", "other", "agent")]
        assert [each.is_leader for each in (in_a_block, first, other, second)] == [True, False, True, True]
        assert caplog.text.count("Closing the earlier manager named 'agent'") == 1
        with pytest.raises(RuntimeError, match="already open"):
            await second.open()
        await cell(close_all())
        assert [each.is_leader for each in (in_a_block, other, second)] == [True, False, False]


async def test_close_all_closes_what_no_variable_names():
    before = asyncio.all_tasks()
    for _ in range(2):
        cluster = await cell(FakeCluster(nodes=1, gpus=1).open())
        await cell(cluster.clientset().open())
    await cell(close_all())
    await until(lambda: asyncio.all_tasks() == before)


async def test_open_raises_what_entering_would():
    with pytest.raises(Invalid):
        await Clientset("tcp://nowhere").open()


async def test_a_task_that_dies_between_cells_is_logged_and_then_raised_by_close(caplog):
    async with FakeClientset(gpus=1) as clientset:
        clientset.server.fail_calls("*", Forbidden("not you"), times=10)
        informers = await cell(InformerFactory(clientset).open())
        informers.informer_for(Gpu)
        await until(lambda: "The InformerFactory has closed" in caplog.text)
        with pytest.raises(Forbidden, match="not you"):
            await cell(informers.close())


async def test_a_list_reads_like_its_items(gpus):
    listed = await gpus.list()
    assert len(listed) == 8
    assert list(listed) == listed.items
    assert listed[-1] is listed.items[7]
    assert listed[:2] == listed.items[:2]
    assert listed[0] in listed
    assert bool(listed) is True


@pytest.mark.parametrize("selector", ["", "no-such-label"])
async def test_a_list_is_still_a_message_even_if_empty_and_so_false(gpus, selector):
    listed = await gpus.list(label_selector=selector)
    assert bool(listed) is (selector == "")
    assert listed.metadata.resource_version in repr(listed)
    assert GpuList.parse(bytes(listed)) == listed
    assert GpuList.from_json(listed.to_json()) == listed
    assert pickle.loads(pickle.dumps(listed)) == listed
    assert copy.deepcopy(listed) == listed
