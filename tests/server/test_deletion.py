"""Finalizers and owners."""

from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.internal.runtime.sockets import dial
from deviceapi.owners import set_owner
from deviceapi.v1alpha1 import Gpu, OwnerReference
from deviceapi_client import Clientset, Controller, InformerFactory
from tests.support.helpers import plain_gpu, ready, summary, take
from tests.support.nvidia_schema import NvidiaClient

pytestmark = pytest.mark.device_server(gpus=1)

FIRST, SECOND = "example.com/first", "example.com/second"


async def create(gpus, name, *owners, finalizers=()):
    gpu = plain_gpu(name)
    gpu.metadata.finalizers = list(finalizers)
    for owner in owners:
        set_owner(gpu, owner)
    return await gpus.create(gpu)


async def names(gpus):
    return [gpu.metadata.name for gpu in (await gpus.list(field_selector="status.discovered=false")).items]


async def test_an_object_is_marked_once_stays_through_a_restart_and_goes_with_its_last_finalizer(device_server, gpus):
    created = await create(gpus, "a", finalizers=[FIRST])
    await gpus.add_finalizer("a", SECOND)
    assert (await gpus.add_finalizer("a", SECOND)).metadata.finalizers == [FIRST, SECOND]

    await gpus.delete("a")
    marked = await gpus.get("a")
    assert created.metadata.creation_timestamp < marked.metadata.deletion_timestamp <= device_server.clock.now()
    assert marked.metadata.generation == created.metadata.generation + 1
    await device_server.run_for(1)
    await gpus.delete("a")
    await device_server.restart()
    await device_server.settle()
    assert await gpus.get("a") == marked

    with pytest.raises(errors.Invalid, match="being deleted"):
        await gpus.add_finalizer("a", "example.com/late")
    with pytest.raises(errors.AlreadyExists):
        await create(gpus, "a")
    unmarked = await gpus.patch("a", {"metadata": {"labels": {"still": "writable"}}})
    unmarked.metadata.deletion_timestamp = None
    latest = await gpus.update(unmarked)
    assert latest.metadata.deletion_timestamp == marked.metadata.deletion_timestamp
    async with gpus.watch(resource_version=latest.metadata.resource_version) as events:
        for finalizer in (FIRST, FIRST, SECOND):
            await gpus.remove_finalizer("a", finalizer)
        assert summary(await take(events, 2)) == [("MODIFIED", "a"), ("DELETED", "a")]
    assert await names(gpus) == []


async def test_only_a_delete_marks_an_object_and_finalizers_are_checked(device_server, gpus):
    gpu = plain_gpu("a")
    gpu.metadata.deletion_timestamp = device_server.clock.now()
    gpu = await gpus.create(gpu)
    assert gpu.metadata.deletion_timestamp is None
    gpu.metadata.deletion_timestamp = device_server.clock.now()
    assert (await gpus.update(gpu)).metadata.deletion_timestamp is None
    for finalizers in (["no spaces"], [""], [f"example.com/f{number}" for number in range(33)]):
        with pytest.raises(errors.Invalid, match="finalizers"):
            await create(gpus, "b", finalizers=finalizers)
    with pytest.raises(errors.Conflict):
        await gpus.add_finalizer("a", FIRST, uid="a-namesake")


async def test_a_client_that_lacks_the_fields_cannot_drop_them(device_server, gpus):
    before = await create(gpus, "a", await create(gpus, "owner"), finalizers=[FIRST])
    async with dial(Path(device_server.target.removeprefix("unix://"))) as channel:
        nvidia = NvidiaClient(channel)
        await nvidia.call("DeleteGpu", name="a")
        for method in ("UpdateGpu", "UpdateGpuStatus"):
            theirs = (await nvidia.call("GetGpu", name="a")).gpu
            theirs.spec.uuid = "changed"
            await nvidia.call(method, gpu=theirs)
    after = await gpus.update(plain_gpu("a", "written blindly"))
    assert after.metadata.finalizers == [FIRST]
    assert after.metadata.owner_references == before.metadata.owner_references
    assert after.metadata.deletion_timestamp

    after.metadata.finalizers = []
    await gpus.update(after)
    assert await names(gpus) == ["owner"]


async def test_an_update_that_names_no_version_only_adds(gpus):
    wanted = plain_gpu("a")
    wanted.metadata.finalizers = [FIRST]
    await gpus.create(wanted)
    await gpus.add_finalizer("a", SECOND)
    assert (await gpus.update(wanted)).metadata.finalizers == [FIRST, SECOND]


async def test_dependents_go_once_all_their_owners_have_gone_and_keep_their_own_finalizers(device_server, gpus):
    one, other = await create(gpus, "one", finalizers=[FIRST]), await create(gpus, "other")
    await create(gpus, "grandchild", await create(gpus, "child", one, finalizers=[SECOND]))
    await create(gpus, "shared", one, other)

    async def left_after(call):
        await call
        await device_server.settle()
        return await names(gpus)

    assert await left_after(gpus.delete("one")) == ["child", "grandchild", "one", "other", "shared"]
    assert await left_after(gpus.remove_finalizer("one", FIRST)) == ["child", "grandchild", "other", "shared"]
    assert await left_after(gpus.remove_finalizer("child", SECOND)) == ["other", "shared"]
    assert await left_after(create(gpus, "one")) == ["one", "other", "shared"]
    assert await left_after(gpus.delete("other")) == ["one"], "a namesake is no owner"
    assert await left_after(create(gpus, "late", other)) == ["one"]


async def test_an_owner_that_cannot_be_looked_up_is_not_gone(device_server, gpus):
    gpu = plain_gpu("a")
    gpu.metadata.owner_references = [OwnerReference(api_version="example.com/v1", kind="Job", name="j", uid="1")]
    await gpus.create(gpu)
    await device_server.settle()
    assert await names(gpus) == ["a"]
    with pytest.raises(errors.Invalid, match="has no uid"):
        set_owner(gpu, plain_gpu("never-created"))


async def test_collection_waits_out_a_full_disk(device_server, gpus):
    owner = await create(gpus, "owner")
    await create(gpus, "child", owner)
    await gpus.delete("owner")
    with device_server.full_disk():
        await device_server.run_for(3)
    await device_server.run_for(10)
    assert await names(gpus) == []


async def test_collection_that_a_crash_cuts_short_is_finished_by_the_next_start(processes):
    server = await processes.fake("--gpus=0", "--kubelet-socket=")
    async with Clientset(processes.target) as clientset:
        gpus = clientset.device_v1alpha1.gpus
        last = None
        for number in range(300):
            last = await create(gpus, f"link-{number}", *filter(None, [last]))
        async with gpus.watch(resource_version=last.metadata.resource_version) as events:
            await gpus.delete("link-0")
            await take(events, 2)
            server.kill()
        await server.ends()
    server = await processes.fake("--gpus=0", "--kubelet-socket=")
    await server.logs("Deleted Gpu 'link-299', because its owner Gpu 'link-298' is gone")
    async with Clientset(processes.target) as clientset:
        assert await names(clientset.device_v1alpha1.gpus) == []


async def test_a_reconciler_goes_on_seeing_what_it_deleted_while_a_finalizer_holds_it(
    device_server, device_clientset, gpus
):
    await create(gpus, "a", finalizers=[FIRST])
    seen = []

    async def reconcile(key):
        gpu = informer.lister.get(key)
        seen.append(gpu and bool(gpu.metadata.deletion_timestamp))
        if seen == [False]:
            await gpus.delete(key)

    async with InformerFactory(device_clientset) as informers:
        informer = informers.informer_for(Gpu, field_selector="metadata.name=a")
        async with Controller(reconcile, informer):
            await device_server.settle()
            assert seen == [False, True]
            await gpus.remove_finalizer("a", FIRST)
            await device_server.settle()
    assert seen == [False, True, None]


async def test_a_removed_gpu_is_held_as_plain_data_and_its_return_calls_the_deletion_off(device_server, gpus):
    (name,) = device_server.gpus
    await gpus.add_finalizer(name, FIRST)
    await device_server.unplug_gpu(name)
    await gpus.clear_fault(name)
    held = await gpus.get(name)
    assert held.metadata.deletion_timestamp
    assert not held.status.discovered

    await device_server.plug_gpu(name)
    back = await gpus.get(name)
    assert back.metadata.deletion_timestamp is None
    assert back.metadata.finalizers == [FIRST]
    assert ready(back).status == "True"
