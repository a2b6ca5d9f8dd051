"""What the server depends on is removed, replaced, hung or set wrong under it."""

import contextlib
import json
import os
import shutil
import sqlite3
import threading
from datetime import timedelta

import pytest

from deviceapi import errors
from deviceapi.keys import ObjectKey
from deviceapi.v1alpha1 import ReleaseTerms
from deviceapi_client import Clientset
from deviceapi_fake import FakeServer
from deviceapi_server.app import api_socket
from deviceapi_server.store import keeper, sqlite, store
from deviceapi_server.store.disk import ContentsLost, DiskError, Row
from deviceapi_server.system.sockets import is_served
from tests.support.helpers import checks, condition, inside, plain_gpu, statuses, until

pytestmark = pytest.mark.usefixtures("loop_errors")
CORDON = condition("OperatorReady", "False")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(store, "_CHECK_SECONDS", 0.02)
    monkeypatch.setattr(api_socket, "POLL_SECONDS", 0.02)


@pytest.fixture
def database(folder):
    return folder / "db/state.db"


def on(database):
    return FakeServer(f"--datastore-endpoint=sqlite://{database}", gpus=3)


def problem(server, check):
    return inside(server).running.problems().get(check)


def replace(path):
    (other := path.with_name("other")).write_text("a copy")
    other.replace(path)


LOSSES = {
    # It is renamed first, since the server may be adding a file to it.
    "its folder is removed": lambda path: shutil.rmtree(path.parent.rename(path.parent.with_name("gone"))),
    "its folder is moved": lambda path: path.parent.rename(path.parent.with_name("moved")),
    "it is removed": lambda path: path.unlink(),
    "its log is removed": lambda path: path.with_name("state.db-wal").unlink(),
    "its log is emptied": lambda path: path.with_name("state.db-wal").write_text(""),
    "it is replaced": replace,
    "it is overwritten": lambda path: path.write_text("a copy"),
}


@pytest.mark.parametrize("is_idle", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
async def test_a_lost_database_is_written_again(database, caplog, loss, is_idle):
    unserved = Row("jobs.example.com", ObjectKey("job"), b"data")
    with contextlib.closing(sqlite.SqliteDisk(database)) as disk:
        disk.commit(1, [unserved])
    async with on(database) as server, server.clientset() as clientset:
        gpus = clientset.device_v1alpha1.gpus
        await gpus.set_condition(server.gpus[0], CORDON)
        await server.settle()
        LOSSES[loss](database)
        if is_idle:
            await until(lambda: "written again from memory" in caplog.text)
        await gpus.set_condition(server.gpus[1], CORDON)
        assert not problem(server, "store")

    async with on(database) as server, server.kubelet() as kubelet:
        assert list(kubelet.devices().values()) == ["Unhealthy", "Unhealthy", "Healthy"]
    with contextlib.closing(sqlite.SqliteDisk(database)) as disk:
        assert unserved in disk.load().rows
    if loss in ("it is replaced", "it is overwritten"):
        assert [each.read_text() for each in database.parent.glob("state.db.replaced-*[0-9]")] == ["a copy"]


async def test_writes_fail_while_a_lost_database_cannot_be_written_again(database):
    async with on(database) as server, server.clientset() as clientset:
        gpus = clientset.device_v1alpha1.gpus
        await server.settle()  # A write that came meanwhile would make the folder again.
        shutil.rmtree(database.parent)
        database.parent.touch()
        with pytest.raises(errors.Unavailable, match="disk is failing"):
            await gpus.set_condition(server.gpus[0], CORDON)
        database.parent.unlink()
        await until(lambda: not problem(server, "store"))
    with contextlib.closing(sqlite.SqliteDisk(database)) as disk:
        assert set(server.gpus) <= {row.key.name for row in disk.load().rows}


@pytest.mark.parametrize("loss", ["its folder is removed", "it is overwritten"])
@pytest.mark.parametrize("moment", ["before the first write", "just before the end"])
async def test_a_loss_is_also_noticed_at_the_start_and_the_end(database, monkeypatch, loss, moment):
    monkeypatch.setattr(store, "_CHECK_SECONDS", 600)
    async with on(database) as server, server.clientset() as clientset:
        await clientset.device_v1alpha1.gpus.set_condition(server.gpus[0], CORDON)
        if moment == "just before the end":
            LOSSES[loss](database)
    with contextlib.closing(sqlite.SqliteDisk(database)) as disk:
        contents = disk.load()
        assert any(b"OperatorReady" in row.data for row in contents.rows)
        if moment == "before the first write":
            LOSSES[loss](database)
            with pytest.raises(ContentsLost):
                disk.commit(contents.revision + 1, [])


def test_a_restore_that_fails_moves_nothing(database):
    with contextlib.closing(sqlite.SqliteDisk(database)) as disk:
        disk.commit(1, rows := [Row("jobs.example.com", ObjectKey("job"), b"data")])
        database.with_name("state.db.new").mkdir()
        with pytest.raises(DiskError):
            disk.restore(2, [])
    with contextlib.closing(sqlite.SqliteDisk(database)) as disk:
        assert disk.load() == (1, rows)


@pytest.mark.parametrize("statement", ["VACUUM INTO '{}.copy'", "PRAGMA wal_checkpoint(TRUNCATE)"])
async def test_a_backup_or_a_touch_is_no_loss(database, caplog, statement):
    async with on(database) as server, server.clientset() as clientset:
        with contextlib.closing(sqlite3.connect(database)) as reader:
            reader.execute(statement.format(database))
        database.touch()
        await clientset.device_v1alpha1.gpus.set_condition(server.gpus[0], CORDON)
    assert "written again" not in caplog.text


async def test_a_touched_socket_is_no_loss(device_server):
    (socket,) = inside(device_server).running.sockets
    os.utime(socket.path, (0, 0))
    assert socket.is_in_place()


async def test_a_hung_disk_fails_the_check_and_the_writes_and_hides_no_fault(database, monkeypatch):
    answers, commit = threading.Event(), sqlite.SqliteDisk.commit
    async with on(database) as server, server.kubelet() as kubelet, server.clientset() as clientset:
        gpus = clientset.device_v1alpha1.gpus
        await gpus.set_condition(server.gpus[0], CORDON)
        await server.settle()
        with monkeypatch.context() as hung:
            hung.setattr(keeper, "HANG_SECONDS", 0.05)
            hung.setattr(sqlite.SqliteDisk, "commit", lambda *arguments: answers.wait() and commit(*arguments))
            try:
                with pytest.raises(errors.Unavailable, match=r"given up.*has not answered"):
                    await gpus.remove_condition(server.gpus[0], CORDON.type)
                with pytest.raises(errors.Unavailable, match=r"nothing was written.*has not answered"):
                    await gpus.create(plain_gpu("late"))
                await server.inject_xid(1, 79)
                await kubelet.wait_for_allocatable(1)
                assert statuses(await gpus.get(server.gpus[1]))["Ready"] == "False"
                assert (await checks(clientset))["StoreReady"].status == "False"
            finally:
                answers.set()
        await until(lambda: not problem(server, "store"))
        # The write that hung has reached the disk by now, and must have been undone.
        await server.restart()
        assert [statuses(await gpus.get(name))["Ready"] for name in server.gpus] == ["False", "False", "True"]


@pytest.mark.parametrize("whole_folder", [False, True])
@pytest.mark.parametrize("flag", ["--bind-address", "--read-only-bind-address"])
async def test_a_removed_socket_comes_back(folder, flag, whole_folder):
    path = folder / "sockets/api.sock"
    async with FakeServer(f"{flag}=unix://{path}", gpus=2):
        mode = path.stat().st_mode
        shutil.rmtree(path.parent) if whole_folder else path.unlink()
        await until(lambda: is_served(path))
        async with Clientset(f"unix://{path}") as clientset:
            assert len((await clientset.device_v1alpha1.gpus.list()).items) == 2
        assert path.stat().st_mode == mode
    assert not path.exists()


async def test_a_socket_that_cannot_come_back_makes_the_node_unready(folder):
    path = folder / "sockets/api.sock"
    async with (
        FakeServer(f"--read-only-bind-address=unix://{path}") as server,
        server.kubelet(),
        server.clientset() as clientset,
    ):
        path.unlink()
        path.write_text("mine")
        await until(lambda: problem(server, "sockets"))
        await server.settle()
        assert (await checks(clientset))["Ready"].reason == "SocketGone"
        assert path.read_text() == "mine"
        path.unlink()
        await until(lambda: not problem(server, "sockets"))


@pytest.mark.parametrize("damage", [lambda _: "", lambda text: text.replace("GPU-", "CPU-")], ids=["empty", "edited"])
async def test_a_cdi_spec_that_is_altered_in_place_is_written_again(folder, damage):
    async with FakeServer("--device-list-strategy=cdi-cri", f"--cdi-root={folder}/cdi") as server, server.kubelet():
        await server.settle()
        (spec,) = (folder / "cdi").glob("*.json")
        text = spec.read_text()
        spec.write_text(damage(text))
        await server.settle()
        assert json.loads(spec.read_text()) == json.loads(text)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("hours", [-1, 1])
async def test_a_release_lasts_its_time_whatever_the_time_of_day(device_server, device_clientset, hours, restarts):
    terms = ReleaseTerms(id="repair", timeout=timedelta(seconds=300), force=True)
    await device_clientset.device_v1alpha1.gpus.begin_release(device_server.gpus[0], terms)
    clock = device_server.clock
    clock.set(clock.now() + timedelta(hours=hours))
    if restarts:
        await device_server.restart()
    for seconds, is_open in ((200, False), (101, True)):
        clock.advance(seconds)
        await device_server.settle()
        assert device_server.driver_is_open == is_open
