"""No damage to the database returns a faulty or cordoned GPU to service, and no ordinary start holds one."""

import contextlib
import functools
import random
import shutil
import sqlite3

import pytest

from deviceapi.clock import Clock
from deviceapi.health import findings
from deviceapi.wire.device_v1alpha1 import EVENT_KIND, GPU_KIND, GPU_NODE_KIND, Gpu
from deviceapi_client import Clientset
from deviceapi_fake import FakeServer
from deviceapi_server.node.model.lost_state import hold_rows, verdict_of
from deviceapi_server.store.backup import BackedUpDisk
from deviceapi_server.store.disk import DiskError
from deviceapi_server.store.loading import Upkeep, load
from deviceapi_server.store.sqlite import SqliteDisk
from tests.support.commands import call_ctl
from tests.support.helpers import checks, condition, inside, plain_gpu, ready, until

HOLD = "database.OperatorReady"
DATABASE, LOG, BACKUP = "state.db", "state.db-wal", "state.db.verdicts"


@pytest.fixture
async def server(folder):
    """GPU 0 is faulty, GPU 1 is cordoned, and GPU 2 has been through both and is well."""
    async with FakeServer(f"--datastore-endpoint=sqlite://{folder}/db/{DATABASE}", gpus=3) as server:
        async with server.clientset() as clientset:
            gpus = clientset.device_v1alpha1.gpus
            await server.inject_xid(2, 48)
            await gpus.set_condition(server.gpus[2], condition("OperatorReady", False))
            await gpus.clear_fault(server.gpus[2])
            await gpus.remove_condition(server.gpus[2], "OperatorReady")
            await gpus.create(plain_gpu("mine"))
            await server.inject_xid(0, 48)
            await gpus.set_condition(server.gpus[1], condition("OperatorReady", False, reason="Fan"))
        yield server


def files_in(folder):
    """What a kill would leave."""
    return {name: (folder / name).read_bytes() for name in (DATABASE, LOG, BACKUP) if (folder / name).exists()}


def lay_out(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)


def loaded(folder):
    upkeep = Upkeep(lambda _: None, functools.partial(hold_rows, node_name="node", clock=Clock()))
    with contextlib.closing(BackedUpDisk(folder / DATABASE, verdict_of)) as disk:
        return load(disk, [GPU_KIND, GPU_NODE_KIND, EVENT_KIND], upkeep)


def findings_in(contents):
    gpus = (Gpu.FromString(row.data) for row in contents.rows if row.resource == GPU_KIND.resource)
    return {gpu.metadata.name: findings(gpu) for gpu in gpus if gpu.status.discovered}


def damaged(data, generator):
    at = generator.randrange(generator.choice([100, len(data), len(data), len(data)]))
    block = at - at % 512
    match generator.choice(["bit", "bit", "bit", "zeros", "noise", "cut"]):
        case "bit":
            return data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :]
        case "zeros":
            return data[:block] + bytes(4096) + data[block + 4096 :]
        case "noise":
            return data[:block] + generator.randbytes(512) + data[block + 512 :]
    return data[: generator.choice([at, block])]


async def ctl(server, command):
    return await call_ctl(*command.split(), NVIDIA_DEVICE_API_TARGET=server.target)


async def reasons(server):
    async with server.clientset() as clientset:
        return [ready(await clientset.device_v1alpha1.gpus.get(name)).reason for name in server.gpus]


@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.simulation)])
@pytest.mark.parametrize(
    ("is_killed", "victim"), [(False, DATABASE), (False, BACKUP), (True, DATABASE), (True, LOG)], ids=str
)
async def test_damage_at_any_offset_changes_no_verdict(server, folder, is_killed, victim, rounds):
    if not is_killed:
        await server.stop()
    files = files_in(folder / "db")
    copy = folder / "copy"
    lay_out(copy, files)
    contents, damage = loaded(copy)
    assert damage is None
    truth = findings_in(contents)
    assert [len(truth[name]) for name in server.gpus] == [1, 1, 0]
    for seed in range(rounds):
        lay_out(copy, files | {victim: damaged(files[victim], random.Random(seed))})
        contents, damage = loaded(copy)
        found = findings_in(contents)
        if damage and not damage.has_every_verdict:
            assert all(HOLD in [finding.condition for finding in each] for each in found.values()), seed
        else:
            assert found == truth, seed


HARMS = {
    "its first page is zeroed": lambda files: files | {DATABASE: bytes(4096) + files[DATABASE][4096:]},
    "it is emptied": lambda files: files | {DATABASE: b""},
    "it is removed": lambda files: {BACKUP: files[BACKUP]},
    "a bit of an object is flipped": lambda files: (
        files | {DATABASE: files[DATABASE].replace(b"OperatorReady", b"OperatorReadx")}
    ),
    "its format is flipped": lambda files: files | {DATABASE: files[DATABASE][:63] + b"\3" + files[DATABASE][64:]},
}
HARMS_AFTER_A_KILL = {
    "its log is removed": lambda files: {name: files[name] for name in (DATABASE, BACKUP)},
    "its log is cut short": lambda files: files | {LOG: files[LOG][: files[LOG].index(b"XidError")]},
    "its log's last frame is bad": lambda files: files | {LOG: files[LOG][:-1] + bytes([files[LOG][-1] ^ 1])},
}


@pytest.mark.parametrize("harm", HARMS | HARMS_AFTER_A_KILL)
async def test_the_verdicts_are_recovered_and_nothing_is_held(server, folder, harm):
    killed = files_in(folder / "db")
    await server.stop()
    files = HARMS[harm](files_in(folder / "db")) if harm in HARMS else HARMS_AFTER_A_KILL[harm](killed)
    lay_out(folder / "db", files)
    for _ in range(2):
        await server.restart()
        assert await reasons(server) == ["XidError", "Fan", "InService"]
    async with server.clientset() as clientset:
        events = await clientset.device_v1alpha1.events.list(field_selector="reason=DatabaseDamaged")
    assert [event.severity for event in events.items] == ["Critical"]


@pytest.mark.parametrize("harm", ["its first page is zeroed", "a bit of an object is flipped"])
async def test_the_objects_that_are_unharmed_are_recovered_too(server, folder, harm):
    await server.stop()
    lay_out(folder / "db", HARMS[harm](files_in(folder / "db")))
    await server.start()
    async with server.clientset() as clientset:
        assert (await clientset.device_v1alpha1.gpus.get("mine")).metadata.name == "mine"
        assert [event.xid for event in await clientset.device_v1alpha1.gpus.events(server.gpus[0])] == [48]


async def test_a_kill_before_the_backup_is_in_place_is_no_damage(server, folder):
    earlier = files_in(folder / "db")[BACKUP]
    await server.inject_xid(2, 79)
    lay_out(folder / "copy", files_in(folder / "db") | {BACKUP: earlier, f"{BACKUP}.new": b"half"})
    contents, damage = loaded(folder / "copy")
    assert damage is None
    assert [finding.xid for finding in findings_in(contents)[server.gpus[2]]] == [79]


async def test_a_power_cut_within_a_commit_is_no_damage(server, folder):
    before = files_in(folder / "db")
    await server.inject_xid(2, 79)
    log = files_in(folder / "db")[LOG]
    for end in range(len(before[LOG]), len(log), 3000):
        lay_out(folder / "copy", before | {LOG: log[:end]})
        assert loaded(folder / "copy")[1] is None


@pytest.mark.parametrize("files", [{}, {DATABASE: b""}, {DATABASE: b"", f"{BACKUP}.new": b""}], ids=str)
def test_a_first_start_is_no_damage_even_if_one_was_killed_before(folder, files):
    lay_out(folder / "db", files)
    assert loaded(folder / "db") == (None, None)


async def test_a_log_without_its_database_shows_that_there_was_one(server, folder):
    lay_out(folder / "copy", {LOG: files_in(folder / "db")[LOG]})
    for _ in range(2):
        assert loaded(folder / "copy")[1].has_every_verdict is False


async def test_a_backup_is_not_trusted_after_an_earlier_release_has_written(server, folder):
    await server.stop()
    with contextlib.closing(sqlite3.connect(folder / "db" / DATABASE)) as connection, connection:
        connection.execute("UPDATE objects SET data = x'ff' WHERE name = ?", (server.gpus[2],))
        connection.execute("UPDATE store SET revision = revision + 1")
    await server.start()
    assert await reasons(server) == ["XidError", "Fan", "DatabaseDamaged"]


async def test_a_backup_that_is_removed_is_written_again(server, folder):
    (folder / "db" / BACKUP).unlink()
    async with server.clientset() as clientset:
        await clientset.device_v1alpha1.gpus.delete("mine")
    assert (folder / "db" / BACKUP).exists()


async def lose_everything(server, folder):
    await server.stop()
    lay_out(folder / "db", {DATABASE: bytes(8192), BACKUP: bytes(512)})


async def test_gpus_whose_verdicts_are_lost_are_held_until_an_operator_releases_them(server, folder):
    await lose_everything(server, folder)
    for _ in range(2):
        await server.restart()
        assert await reasons(server) == ["DatabaseDamaged"] * 3
    async with server.kubelet() as kubelet, Clientset(server.target) as clientset:
        assert kubelet.allocatable() == 0
        held = await clientset.device_v1alpha1.gpus.get(server.gpus[0])
        assert [finding.affects_running_pods for finding in findings(held)] == [False]
        assert (await checks(clientset))["DatabaseReady"].status == "False"
        command = f"device-ctl clear --all --condition {HOLD}"
        assert command in (await ctl(server, "doctor")).stdout
        assert command in (await ctl(server, "describe gpu 0")).stdout
        await ctl(server, command.removeprefix("device-ctl "))
        await kubelet.wait_for_allocatable(3)
        await clientset.device_v1alpha1.gpu_nodes.wait_for("fake-node", lambda node: not node.metadata.annotations)
    await server.restart()
    assert await reasons(server) == ["InService"] * 3
    assert "database" not in inside(server).running.problems()


async def test_the_hold_outlasts_a_start_that_finds_no_gpu(server, folder):
    await lose_everything(server, folder)
    for name in server.gpus:
        await server.unplug_gpu(name)
    await server.start()
    await server.stop()
    for name in server.gpus:
        await server.plug_gpu(name)
    await server.start()
    assert await reasons(server) == ["DatabaseDamaged"] * 3


async def test_the_hold_outlasts_a_start_on_a_disk_that_takes_no_new_database(server, folder, monkeypatch):
    def refuse(*_):
        raise DiskError("no space left")

    await lose_everything(server, folder)
    with monkeypatch.context() as full:
        full.setattr(SqliteDisk, "restore", refuse)
        await server.start()
        assert await reasons(server) == ["DatabaseDamaged"] * 3
        await server.stop()
    await server.start()
    await until(lambda: not inside(server).running.problems()["store"])
    assert await reasons(server) == ["DatabaseDamaged"] * 3
