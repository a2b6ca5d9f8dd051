import asyncio
import contextlib
import os
import shutil
import sqlite3
import stat
import subprocess
import threading
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi_client import Clientset
from deviceapi_fake import FakeKubelet, FakeServer
from deviceapi_server.store import sqlite
from tests.support.helpers import condition, inside, plain_gpu, ready, statuses, summary, take, until

SAMPLES = Path(__file__).with_name("databases")


@pytest.fixture
def path(folder):
    return folder / "state.db"


@contextlib.asynccontextmanager
async def serving(path, *flags):
    async with (
        FakeServer(f"--datastore-endpoint=sqlite://{path}", *flags, gpus=2) as server,
        server.clientset() as clientset,
    ):
        yield server, clientset.device_v1alpha1.gpus


def execute(path, *statements):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return [connection.execute(statement).fetchall() for statement in statements][-1]


async def test_objects_and_versions_outlive_a_restart(path):
    async with serving(path) as (server, gpus):
        kept = await gpus.create(plain_gpu("kept", "it's'); DROP TABLE objects; --"))
        await gpus.create(plain_gpu("gone"))
        await gpus.delete("gone")
        before = await gpus.list()
        await server.restart()
        assert await gpus.list() == before
        async with gpus.watch(resource_version=before.metadata.resource_version) as events:
            new = await gpus.create(plain_gpu("new"))
            assert summary(await take(events, 1)) == [("ADDED", "new")]
        assert int(new.metadata.resource_version) > int(before.metadata.resource_version)
        with pytest.raises(errors.Expired):
            await gpus.watch(resource_version=kept.metadata.resource_version).__aenter__()
        assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.glob("state.db*")} == {0o600}


async def test_a_version_from_a_restored_databases_lost_future_is_not_resumed(path):
    async with serving(path) as (server, gpus):
        await server.stop()
        shutil.copy(path, f"{path}.backup")
        await server.start()
        lost = await gpus.create(plain_gpu("lost"))
        await server.stop()
        shutil.copy(f"{path}.backup", path)
        await server.start()
        for name in "abc":
            await gpus.create(plain_gpu(name))
        with pytest.raises(errors.Expired):
            await gpus.watch(resource_version=lost.metadata.resource_version).__aenter__()


async def test_a_write_is_neither_answered_nor_seen_until_it_is_on_disk_and_those_that_wait_share_a_commit(
    path, monkeypatch
):
    commits, may_commit, commit = [], threading.Event(), sqlite.SqliteDisk.commit

    def slow_commit(disk, revision, rows):
        commits.append(len(rows))
        may_commit.wait()
        commit(disk, revision, rows)

    monkeypatch.setattr("deviceapi_server.store.store._STAGING_SECONDS", 60)
    async with serving(path) as (server, gpus):
        monkeypatch.setattr(sqlite.SqliteDisk, "commit", slow_commit)
        writes = [asyncio.create_task(gpus.create(plain_gpu("first")))]
        await until(lambda: commits)
        writes += [asyncio.create_task(gpus.create(plain_gpu(f"g{number}"))) for number in range(20)]
        await until(lambda: inside(server).running.store.waiting_writes == 20)
        assert len((await gpus.list()).items) == 2
        assert any(write.done() for write in writes) is False
        may_commit.set()
        await asyncio.gather(*writes)
    assert commits == [1, 20]


@pytest.mark.parametrize("format", range(1, len(sqlite.MIGRATIONS) + 1))
async def test_a_sample_of_every_format_opens_whole(path, format):
    """Each sample was written by the release that brought its format, and must never be written again."""
    shutil.copy(SAMPLES / f"format-{format}.db", path)
    server = FakeServer(f"--datastore-endpoint=sqlite://{path}", gpus=2)
    inside(server).node.boot_id = "sample-boot"
    async with server, server.clientset() as clientset:
        faulty, cordoned, mine = [await clientset.device_v1alpha1.gpus.get(name) for name in (*server.gpus, "mine")]
    assert [fault.xid for fault in faulty.status.faults] == [48]
    assert [record.code for record in faulty.status.xids] == [13, 48]
    assert ready(cordoned).message == "OperatorReady: fan noise"
    assert cordoned.metadata.labels == {"rack": "7"}
    assert mine.spec.uuid == "é"
    assert mine.metadata.annotations == {"note": "kept"}
    assert statuses(mine) == {"Mine": "Unknown"}


async def test_an_older_format_is_migrated_and_a_newer_one_is_refused_untouched(path, monkeypatch):
    shutil.copy(SAMPLES / "format-1.db", path)
    with monkeypatch.context() as newer_release:
        newer_release.setattr(sqlite, "MIGRATIONS", [*sqlite.MIGRATIONS, ("ALTER TABLE store ADD COLUMN more",)])
        async with serving(path) as (_, gpus):
            await gpus.set_condition("mine", condition("New", True))
    assert execute(path, "SELECT more FROM store", "PRAGMA user_version") == [(len(sqlite.MIGRATIONS) + 1,)]
    written = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(ValueError, match="run the newer release"):
        await serving(path).__aenter__()
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == written


async def test_another_programs_database_is_refused_untouched(path):
    execute(path, "CREATE TABLE kine (id)")
    written = path.read_bytes()
    with pytest.raises(ValueError, match="another program wrote it"):
        await serving(path).__aenter__()
    assert path.read_bytes() == written


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"not a database" * 1000),
        lambda path: path.write_bytes(path.read_bytes()[:6000]),
        lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 4096 + path.read_bytes()[8192:]),
        lambda path: execute(path, "UPDATE objects SET data = x'ffff'"),
        lambda path: execute(path, "UPDATE objects SET data = 5"),
        lambda path: execute(path, "DROP TABLE objects"),
    ],
    ids=["garbage", "cut short", "a bad page", "a bad object", "a bad type", "no table"],
)
async def test_an_earlier_releases_corrupt_database_is_set_aside_loudly_and_its_gpus_are_held(path, damage, caplog):
    shutil.copy(SAMPLES / "format-1.db", path)
    damage(path)
    damaged = path.read_bytes()
    async with serving(path) as (server, gpus), server.kubelet() as kubelet:
        assert list(kubelet.devices().values()) == ["Unhealthy", "Unhealthy"]
        await gpus.create(plain_gpu("new"))
    (aside,) = path.parent.glob("state.db.corrupt-*")
    assert aside.read_bytes() == damaged
    assert str(aside) in caplog.text
    assert "CRITICAL" in [record.levelname for record in caplog.records if "is damaged" in record.getMessage()]


@pytest.mark.parametrize("is_linked", [False, True])
async def test_what_a_killed_server_left_in_its_log_is_read_though_its_index_cannot_be_made(processes, is_linked):
    stored = processes.folder / "elsewhere.db" if is_linked else processes.database
    if is_linked:
        processes.database.symlink_to(stored)
    server = await processes.fake("--gpus=0")
    async with Clientset(processes.target) as clientset:
        await clientset.device_v1alpha1.gpus.create(plain_gpu("acknowledged"))
    server.kill()
    await server.ends()
    (index := Path(f"{stored}-shm")).unlink()
    index.symlink_to("no/such/folder")  # It fails as on a full disk, and needs no root.
    with contextlib.closing(sqlite.SqliteDisk(processes.database)) as disk:
        assert "acknowledged" in [row.key.name for row in disk.load().rows]


async def test_a_link_that_loops_is_refused_with_a_message(path):
    path.symlink_to(path)
    with pytest.raises(ValueError, match="cannot use the database"):
        await serving(path).__aenter__()


async def test_the_file_does_not_grow_with_the_number_of_writes(path):
    async with serving(path) as (server, gpus):
        for number in range(300):
            await gpus.create(plain_gpu(f"g{number}", "x" * 20_000))
            await gpus.delete(f"g{number}")
        await server.stop()
    assert path.stat().st_size < 100_000


needs_mounts = pytest.mark.skipif(
    os.geteuid() != 0 or subprocess.run(["sh", "-c", "unshare --mount true"], check=False).returncode != 0,
    reason="needs a mount namespace of its own",
)


@needs_mounts
@pytest.mark.parametrize(
    ("breaks", "mends"),
    [
        (
            "cp -a $D $D.kept; mount -t tmpfs -o size=1m none $D; cp -a $D.kept/. $D; cat /dev/zero >$D/filler",
            "rm $D/filler",
        ),
        ("mount --bind -o ro $D $D", "mount -o remount,bind,rw $D"),
    ],
    ids=["full", "read-only"],
)
@pytest.mark.parametrize("stopped_by", ["terminate", "kill", None])
async def test_a_server_starts_on_a_failing_disk_and_recovers_with_it(processes, breaks, mends, stopped_by):
    (disk := processes.folder / "disk").mkdir()
    processes.database = disk / "state.db"
    if stopped_by:
        earlier = await processes.fake("--gpus=4")
        await processes.inject("xid", 0, 79)
        getattr(earlier, stopped_by)()
        await earlier.ends()
    prefix = ("unshare", "--mount", "sh", "-c", f'{breaks}; exec "$@"', "sh")
    server = processes.start("device-fake-server", *processes.flags, "--gpus=4", prefix=prefix, D=str(disk))
    await server.logs("export")
    async with FakeKubelet(processes.kubelet_socket) as kubelet, Clientset(processes.target) as clientset:
        gpus, healthy = clientset.device_v1alpha1.gpus, 3 if stopped_by else 4
        await kubelet.wait_for_allocatable(healthy)
        with pytest.raises(errors.Unavailable, match="disk is failing"):
            await gpus.create(plain_gpu("big", "x" * 200_000))
        await processes.inject("xid", 1, 48)
        await kubelet.wait_for_allocatable(healthy - 1)
        await kubelet.admit("pod")

        command = ["nsenter", "-t", str(server.pid), "-m", "sh", "-c", mends]
        await asyncio.to_thread(subprocess.run, command, env=os.environ | {"D": str(disk)}, check=True)
        faulty = list(kubelet.devices())[1]
        await gpus.wait_for(faulty, condition="Ready", status="False", timeout=30)
        await gpus.create(plain_gpu("big", "x" * 200_000))
