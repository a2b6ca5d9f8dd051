"""The server as a client that has only NVIDIA's schema sees it, and who owns what on a discovered GPU."""

import asyncio
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from deviceapi import errors
from deviceapi.internal.runtime.sockets import dial
from deviceapi.objects import to_wire
from deviceapi.v1alpha1 import Hardware
from deviceapi.wire import device_v1alpha1 as wire
from tests.support.helpers import condition, plain_gpu, ready, statuses, unhealthy
from tests.support.nvidia_schema import SERVICE, NvidiaClient, first

pytestmark = pytest.mark.device_server(gpus=2)


@pytest.fixture
async def channel(device_server):
    async with dial(Path(device_server.target.removeprefix("unix://"))) as channel:
        yield channel


@pytest.fixture
def nvidia(channel):
    return NvidiaClient(channel)


@pytest.fixture
def name(device_server):
    return device_server.gpus[0]


def blind(name, **conditions):
    listed = [{"type": type, "status": status, "reason": "Theirs"} for type, status in conditions.items()]
    return {"metadata": {"name": name}, "status": {"conditions": listed}}


async def code_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value.code().name


async def test_every_verb_works_in_the_current_layout(nvidia):
    version = (await nvidia.call("ListGpus")).gpu_list.metadata.resource_version
    created = await nvidia.call("CreateGpu", gpu=blind("gpu-0", Ready="True"))
    assert (
        await nvidia.call("GetGpu", name="gpu-0", namespace="default", opts={"resource_version": "1"})
    ).gpu == created
    updated = await nvidia.call("UpdateGpu", gpu={"metadata": {"name": "gpu-0"}, "spec": {"uuid": "u"}})
    assert updated.metadata.generation == 2
    assert statuses(updated) == {"Ready": "True"}
    assert statuses(await nvidia.call("UpdateGpuStatus", gpu=blind("gpu-0", Other="False"))) == {"Other": "False"}
    assert await code_of(nvidia.call("UpdateGpu", gpu=created)) == "ABORTED"
    assert await code_of(nvidia.call("CreateGpu", gpu=created)) == "ALREADY_EXISTS"
    await nvidia.call("DeleteGpu", name="gpu-0")
    assert await code_of(nvidia.call("GetGpu", name="gpu-0")) == "NOT_FOUND"
    assert await code_of(nvidia.call("CreateGpu")) == "INVALID_ARGUMENT"
    assert await code_of(nvidia.call("WatchGpus", opts={"resource_version": "1"}).read()) == "OUT_OF_RANGE"
    watch = nvidia.call("WatchGpus", opts={"resource_version": version})
    assert [(await watch.read()).type for _ in range(4)] == ["ADDED", "MODIFIED", "MODIFIED", "DELETED"]
    watch.cancel()


async def test_the_first_layout_is_served_too(channel, gpus, name):
    nvidia = NvidiaClient(channel, first)
    assert (
        await nvidia.call("GetGpu", name=name, opts={"resource_version": "1", "namespace": "default"})
    ).gpu.spec.uuid == name
    for options, count in (
        ({}, 2),
        ({"resource_version": "0"}, 2),
        ({"namespace": "default"}, 2),
        ({"namespace": "x"}, 0),
    ):
        listed = (await nvidia.call("ListGpus", opts=options)).gpu_list
        assert len(listed.items) == count
    await gpus.create(plain_gpu("new"))
    watch = nvidia.call("WatchGpus", opts={"resource_version": listed.metadata.resource_version})
    assert (await watch.read()).object.metadata.name == "new"
    watch.cancel()


@pytest.mark.parametrize("asked", [True, False])
async def test_a_plain_watch_sends_bookmarks_only_when_asked(channel, gpus, asked):
    version = (await gpus.list()).metadata.resource_version
    request = wire.WatchGpusRequest(opts=wire.ListOptions(resource_version=version, allow_watch_bookmarks=asked))
    watch = channel.unary_stream(SERVICE + "WatchGpus", response_deserializer=wire.WatchGpusResponse.FromString)(
        request.SerializeToString()
    )
    if not asked:
        version = (await gpus.create(plain_gpu("new"))).metadata.resource_version
    event = await watch.read()
    assert event.type == ("BOOKMARK" if asked else "ADDED")
    assert event.object.metadata.resource_version == version
    watch.cancel()


async def test_health_and_reflection_are_served(channel):
    for service in ("", SERVICE.strip("/")):
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == answer.SERVING
    ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    (listed,) = [each async for each in ask(iter([reflection_pb2.ServerReflectionRequest(list_services="")]))]
    names = [service.name for service in listed.list_services_response.service]
    assert SERVICE.strip("/") in names
    files = [
        each
        async for each in ask(reflection_pb2.ServerReflectionRequest(file_containing_symbol=name) for name in names)
    ]
    assert all(each.file_descriptor_response.file_descriptor_proto for each in files)


async def test_pings_with_no_stream_open_are_all_answered(device_server):
    reader, writer = await asyncio.open_unix_connection(device_server.target.removeprefix("unix://"))
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0")
    for number in range(20):  # Back to back, which is far more than one every 5 s. gRPC's default allows three.
        writer.write(b"\0\0\x08\x06\0\0\0\0\0" + number.to_bytes(8))
        while True:
            head = await reader.readexactly(9)
            payload = await reader.readexactly(int.from_bytes(head[:3]))
            assert head[3] != 7, f"GOAWAY: {payload}"
            if head[3:5] == b"\x06\x01":
                break
        assert int.from_bytes(payload) == number
    writer.close()
    await writer.wait_closed()


async def test_an_update_from_a_schema_without_labels_keeps_them(nvidia, gpus, name):
    labelled = await gpus.patch(name, {"metadata": {"labels": {"a": "b"}, "annotations": {"c": "d"}}})
    theirs = (await nvidia.call("GetGpu", name=name)).gpu
    await nvidia.call("UpdateGpu", gpu=theirs)
    await nvidia.call("UpdateGpuStatus", gpu=theirs)
    assert await gpus.get(name) == labelled


async def test_blind_writers_cannot_erase_each_other(nvidia, gpus, name, device_kubelet, device_server):
    await nvidia.call("UpdateGpuStatus", gpu=blind(name, OneReady="False"))
    await nvidia.call("UpdateGpuStatus", gpu=blind(name, TwoReady="False"))
    await nvidia.call("UpdateGpuStatus", gpu=blind(name, TwoReady="True"))
    gpu = await gpus.patch(name, {"status": {"conditions": [{"type": "Three", "status": "True"}]}})
    assert statuses(gpu) == {
        "Ready": "False",
        "NVMLReady": "True",
        "OneReady": "False",
        "TwoReady": "True",
        "Three": "True",
    }
    await device_server.settle()
    assert unhealthy(device_kubelet) == [name]


async def test_the_sidecars_verdict_is_kept_beside_ours(nvidia, device_server, name):
    theirs = await nvidia.call("UpdateGpuStatus", gpu=blind(name, NVMLReady="False"))
    assert statuses(theirs) == {"Ready": "False", "NVMLReady": "True", "ExternalNVMLReady": "False"}
    await device_server.inject_xid(name, 79)
    theirs = await nvidia.call("UpdateGpuStatus", gpu=blind(name, NVMLReady="True"))
    assert statuses(theirs) == {"Ready": "False", "NVMLReady": "False", "ExternalNVMLReady": "True"}
    assert theirs.status.recommended_action == "RESTART_BM"


async def test_our_own_verdict_sent_back_does_not_become_the_writers(nvidia, gpus, device_server, name):
    await device_server.inject_xid(name, 79)
    theirs = (await nvidia.call("GetGpu", name=name)).gpu
    theirs.metadata.resource_version = ""
    await nvidia.call("UpdateGpuStatus", gpu=theirs)
    ours = await gpus.get(name)
    await gpus.clear_fault(name)
    assert statuses(await gpus.update_status(ours, resource_version="")) == {"Ready": "True", "NVMLReady": "True"}


async def test_no_write_changes_what_the_server_owns(gpus, device_server, name):
    await device_server.inject_xid(name, 48)
    before = await gpus.get(name)
    forged = plain_gpu(name, conditions=[condition("Ready", True), condition("NVMLReady", True)])
    forged.status.hardware, forged.status.recommended_action = Hardware(index=9), "NONE"
    version = before.metadata.resource_version
    assert await gpus.update_status(forged, resource_version=version) == before
    assert await gpus.update(forged) == before
    assert await gpus.patch(name, [{"op": "remove", "path": "/status"}]) == before
    for type in ("Ready", "NVMLReady"):
        with pytest.raises(errors.Invalid, match=r"a condition of your own.*clear_fault"):
            await gpus.set_condition(name, condition(type, True))
        with pytest.raises(errors.Invalid, match="belongs to the server"):
            await gpus.remove_condition(name, type)
    with pytest.raises(errors.Invalid, match=r"spec\.uuid"):
        await gpus.patch(name, {"spec": {"uuid": "other"}})
    with pytest.raises(errors.Forbidden, match="cannot be deleted"):
        await gpus.delete(name)


@pytest.mark.parametrize(
    ("given", "summed"),
    [
        ({"Hot": False}, "True"),
        ({"AReady": True}, "True"),
        ({"AReady": "Unknown"}, "Unknown"),
        ({"AReady": "Unknown", "BReady": False}, "False"),
    ],
)
async def test_ready_sums_up_in_the_same_commit_and_only_false_is_unhealthy(
    gpus, device_server, device_kubelet, name, given, summed
):
    for type, status in given.items():
        gpu = await gpus.set_condition(name, condition(type, status))
    assert ready(gpu).status == summed
    await device_server.settle()
    assert unhealthy(device_kubelet) == [name] * (summed == "False")
    gpu.status.conditions.clear()
    assert statuses(await gpus.update_status(gpu)) == {"Ready": "True", "NVMLReady": "True"}


async def test_a_created_gpu_is_plain_data_and_never_offered(gpus, device_server, device_kubelet, name):
    copied = await gpus.get(name)
    copied.metadata.name = "copy"
    assert not (await gpus.create(copied)).status.discovered
    assert not (await gpus.patch("copy", {"status": {"discovered": True}})).status.discovered
    assert ready(await gpus.set_condition("copy", condition("Ready", False))).status == "False"
    with pytest.raises(errors.Invalid, match="plain data"):
        await gpus.clear_fault("copy")
    await device_server.restart()
    await device_server.settle()
    assert list(device_kubelet.devices()) == device_server.gpus
    await gpus.delete("copy")


async def test_unknown_fields_are_stored_and_survive_a_patch(gpus):
    gpu = plain_gpu("a", "u")
    gpu.spec._unknown_fields = b"\xb8\x3e\x07"
    await gpus.create(gpu)
    patched = await gpus.patch("a", {"spec": {"uuid": "v"}})
    assert to_wire(patched).spec.SerializeToString() == b"\x0a\x01v\xb8\x3e\x07"


async def test_a_patch_removes_conditions_only_if_its_writer_has_read_them(gpus, name):
    gpu = await gpus.set_condition(name, condition("OperatorReady", False))
    erase = {"op": "replace", "path": "/status/conditions", "value": []}
    assert await gpus.patch(name, [erase]) == gpu
    test = {"op": "test", "path": "/metadata/resourceVersion", "value": gpu.metadata.resource_version}
    assert ready(await gpus.patch(name, [test, erase])).status == "True"
