"""Kinds that a server takes from descriptor files, with no Python."""

import asyncio
import base64
import contextlib
import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from deviceapi import errors
from deviceapi.internal.runtime.sockets import dial
from deviceapi.owners import set_owner
from deviceapi.v1alpha1 import ObjectMeta
from deviceapi_client import InformerFactory
from deviceapi_fake import FakeServer
from tests.support.helpers import checks, condition, inside, statuses, unhealthy
from tests.support.processes import run, run_async

PROTO = """
syntax = "proto3";
package example.tickets.v1;
import "device/v1alpha1/meta.proto";

// +genclient
message Ticket {
  nvidia.nvsentinel.v1alpha1.ObjectMeta metadata = 1;
  TicketSpec spec = 2;
  TicketStatus status = 3;
}
message TicketSpec { bytes note = 1; }
message TicketStatus { repeated nvidia.nvsentinel.v1alpha1.Condition conditions = 1; }
"""


@pytest.fixture(scope="module")
def t(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "ticket.proto").write_text(PROTO)
    for again in ((), ("--check",)):
        run("device-codegen", "ticket.proto", "--out", "tickets", *again, cwd=folder).check_returncode()
    sys.path.append(str(folder))
    yield importlib.import_module("tickets")
    sys.path.remove(str(folder))


@pytest.fixture
def file(t, folder):
    return Path(shutil.copy(Path(t.__file__).with_name("tickets.kinds.json"), folder))


@pytest.fixture
async def device_server(file):
    async with FakeServer(f"--kind-descriptors={file.parent}", gpus=1) as server:
        await server.settle()
        yield server


@pytest.fixture
def tickets(t, device_clientset):
    return device_clientset.resource(t.Ticket)


def ticket(t, name, note=b""):
    return t.Ticket(metadata=ObjectMeta(name=name), spec=t.TicketSpec(note=note))


def edit_spec(file, edit):
    """As a new run of the generator on a changed message would."""
    described = json.loads(file.read_text())
    files = [FileDescriptorProto.FromString(base64.b64decode(each)) for each in described["files"]]
    edit(next(message for each in files for message in each.message_type if message.name == "TicketSpec"))
    described["files"] = [base64.b64encode(each.SerializeToString()).decode() for each in files]
    file.write_text(json.dumps(described))


async def reloaded(server, clientset):
    """The check's problem, if any."""
    await server.reload()
    await server.settle()
    check = (await checks(clientset))["KindsReady"]
    return "" if check.status == "True" else check.message


async def test_it_is_served_whole_and_outlives_its_file(t, file, device_server, device_clientset, tickets, gpus):
    async with InformerFactory(device_clientset) as informers:
        informer = informers.informer_for(t.Ticket)
        set_owner(owned := ticket(t, "owned"), await tickets.create(ticket(t, "a", b"kept")))
        await tickets.create(owned)
        await tickets.set_condition("a", condition("Done", True))

        file.rename(away := file.with_suffix(".away"))
        await device_server.reload()
        with pytest.raises(errors.Unimplemented, match="--kind-descriptors"):
            await tickets.get("a")
        away.rename(file)
        device_server.clock.advance(11)
        await device_server.settle()
        kept = await tickets.get("a")
        assert kept.spec.note == b"kept"
        assert statuses(kept) == {"Done": "True"}
        await tickets.delete("a")
        await tickets.create(ticket(t, "b"))
        await device_server.settle()
        assert [each.metadata.name for each in informer.lister.list()] == ["b"]


async def test_device_ctl_and_grpcs_reflection_see_a_changed_schema(file, device_server, device_clientset):
    async def ctl(*arguments, **options):
        done = await run_async("device-ctl", "--target", device_server.target, *arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    edit_spec(file, lambda spec: spec.field.add(name="team", number=2, type=FieldDescriptorProto.TYPE_STRING))
    assert await reloaded(device_server, device_clientset) == ""
    await ctl("apply", "-f", "-", input="{kind: Ticket, metadata: {name: a}, spec: {team: ml}}")
    assert yaml.safe_load(await ctl("get", "ticket", "a", "-o", "yaml"))["spec"] == {"team": "ml"}

    async with dial(Path(device_server.target.removeprefix("unix://"))) as channel:
        ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        questions = [{"list_services": ""}, {"file_containing_symbol": "example.tickets.v1.TicketSpec"}]
        listed, found = [each async for each in ask(reflection_pb2.ServerReflectionRequest(**q) for q in questions)]
    assert "example.tickets.v1.TicketService" in [each.name for each in listed.list_services_response.service]
    assert b"team" in found.file_descriptor_response.file_descriptor_proto[0]


async def test_a_schema_that_cannot_read_what_is_stored_is_refused(t, file, device_server, device_clientset, tickets):
    await tickets.create(ticket(t, "a", b"\xff"))
    edit_spec(file, lambda spec: setattr(spec.field[0], "type", FieldDescriptorProto.TYPE_STRING))
    assert "the stored Ticket 'a' does not fit it" in await reloaded(device_server, device_clientset)
    edit_spec(file, lambda spec: setattr(spec.field[0], "type", FieldDescriptorProto.TYPE_UINT32))
    assert "the stored Ticket 'a' does not fit it" in await reloaded(device_server, device_clientset)
    assert (await tickets.get("a")).spec.note == b"\xff"


async def test_no_write_slips_in_between_the_check_and_the_new_schema(t, file, device_server, tickets):
    async def write(name):
        with contextlib.suppress(errors.Unavailable, errors.Invalid):
            await tickets.create(ticket(t, name, b"\xff"))

    store = inside(device_server).running.store
    in_flight = asyncio.create_task(write("before"))
    while not store.waiting_writes and not in_flight.done():  # noqa: ASYNC110 (it must see a single turn of the loop)
        await asyncio.sleep(0)
    await asyncio.sleep(0)
    async with store.standing_still([resource := t.Ticket._kind.resource]):
        seen = store.objects_of(resource)
        await asyncio.gather(in_flight, write("during"))
        assert store.objects_of(resource) == seen


async def test_a_kind_may_move_to_another_file(file, device_server, device_clientset, tickets):
    shutil.copy(file, file.with_name("a.json"))
    described = json.loads(file.read_text().replace("tickets", "coupons"))
    files = (base64.b64decode(each).replace(b"tickets", b"coupons") for each in described["files"])
    file.write_text(json.dumps(described | {"files": [base64.b64encode(each).decode() for each in files]}))
    assert await reloaded(device_server, device_clientset) == ""
    assert (await tickets.list()).items == []


async def test_a_bad_file_fails_its_check_and_nothing_else(file, device_server, device_clientset, tickets):
    good = file.read_text()

    def with_kind(**fields):
        described = json.loads(good)
        described["kinds"][0] |= fields
        return json.dumps(described)

    bad_files = {
        "": "not a descriptor file",
        "[1]": "not a descriptor file",
        "a: !!bool x": "does not fit its !! tag",
        with_kind(field="other"): "do not hold it in the field 'other'",
        "{}": "describes no kind",
        good[:200]: "bad.json",
        " " * 1024 * 1024 + good: "the limit is",
        good: "is served already",
        json.dumps(json.loads(good) | {"files": ["AAAA"]}): "do not load",
        with_kind(message="example.tickets.v1.TicketSpec"): "has no ObjectMeta",
        with_kind(service="nvidia.nvsentinel.v1alpha1.GpuService"): "of the server's own",
        with_kind(plural="gpus", group="device.nvidia.com", version="v1alpha1"): "is served already",
        with_kind(plural="../x"): "is not PLURAL.VERSION.GROUP",
        with_kind(rpcs={"get": "Nothing"}): "bad.json",
    }
    for text, problem in bad_files.items():
        file.with_name("bad.json").write_text(text)
        assert problem in await reloaded(device_server, device_clientset)
    file.with_name("bad.json").rename(file.with_name("r\udce9.json"))
    await device_server.restart()
    async with device_server.kubelet() as kubelet:
        await device_server.settle()
        assert len(kubelet.devices()) == 1
        assert unhealthy(kubelet) == []
        assert (await tickets.list()).items == []
    file.with_name("r\udce9.json").unlink()
    file.write_bytes(f"\ufeff{good}".replace("\n", "\r\n").encode())
    assert await reloaded(device_server, device_clientset) == ""
