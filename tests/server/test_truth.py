"""Whatever befalls a node, no GPU is offered or shown Ready while the simulated machine knows that it is bad."""

import contextlib
import random
import uuid

import pytest

from deviceapi.errors import ApiError
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_fake import FakeClock, FakeServer
from deviceapi_server.store.disk import DiskError
from deviceapi_server.store.sqlite import SqliteDisk
from tests.support.helpers import condition, inside, ready

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("loop_errors")]

FATAL_SXID = "nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): 22003, Fatal, Link 00 NVLW fatal error"
DATA_SUFFIXES = (".db", ".db-wal", ".verdicts")
# The two minutes for which a GPU may give no answer, and the five that a registration may take, each with one poll.
ANSWER_SECONDS = 125
FABRIC_SECONDS = 365


class World:
    """A node that suffers random events, and the truth about its GPUs. The truth never asks the server."""

    def __init__(self, server, kubelet, gpus, database, seed):
        self.server = server
        self.node = inside(server).node
        self.kubelet = kubelet
        self.gpus = gpus
        self.database = database
        self.random = random.Random(seed)
        self.story = []
        self.is_running = True
        self.is_disk_failing = False
        self.hung_since = None
        self.uncured_xids = set()
        self.cordoned = set()
        self.has_dead_switch = False
        self.failing_since = {}
        self.unregistered_since = {}

    @property
    def now(self):
        return self.server.clock.monotonic()

    def why_bad(self, gpu):
        vitals = self.node.vitals[gpu]
        causes = {
            "an Xid": gpu in self.uncured_xids,
            "a cordon": gpu in self.cordoned,
            "a dead switch": self.has_dead_switch,
            "a hung driver": self.hung_since is not None and self.now - self.hung_since > ANSWER_SECONDS,
        }
        # What only the driver knows cannot be seen while it hangs. That is what the two minutes are for.
        if self.hung_since is None:
            causes |= {
                "lost": gpu in self.node.lost,
                "taken out": gpu in self.node.unplugged,
                "failing probes": self.now - self.failing_since.get(gpu, self.now) > ANSWER_SECONDS,
            }
        if self.hung_since is None and gpu not in self.node.failing:
            causes |= {
                "a need for a reset": self.node.recovery_actions.get(gpu),
                "a failed remap": vitals.remap_failed,
                "a failed registration": vitals.fabric_state == "Failed",
                "no registration": self.now - self.unregistered_since.get(gpu, self.now) > FABRIC_SECONDS,
            }
        return [cause for cause, holds in causes.items() if holds]

    async def in_service(self):
        offered = {gpu for gpu, health in self.kubelet.devices().items() if health == "Healthy"}
        shown = set()
        with contextlib.suppress(ApiError):  # A refusal shows nothing as Ready.
            shown = {gpu.spec.uuid for gpu in (await self.gpus.list()).items if ready(gpu).status == "True"}
        return offered, shown

    async def check(self):
        await self.server.settle()
        offered, shown = await self.in_service()
        assert {gpu: self.why_bad(gpu) for gpu in offered if self.why_bad(gpu)} == {}, ", ".join(self.story)
        assert {gpu: self.why_bad(gpu) for gpu in shown if self.why_bad(gpu)} == {}, ", ".join(self.story)

    async def step(self):
        (event,) = self.random.choices(list(EVENTS), list(EVENTS.values()))
        gpu = self.random.choice(sorted(self.node.gpus.keys() - self.node.unplugged))
        self.story.append(f"{event.__name__} {gpu[:8]}")
        await event(self, gpu)
        await self.check()

    # The hardware.

    async def fatal_xid(self, gpu):
        self.node.raise_xid(gpu, self.random.choice([48, 62, 79, 119]))
        self.uncured_xids.add(gpu)

    async def harmless_xid(self, gpu):
        self.node.raise_xid(gpu, self.random.choice([13, 31, 43]))

    async def lose(self, gpu):
        self.node.lose(gpu)

    async def need_a_reset(self, gpu):
        self.node.require_recovery(gpu)

    async def fail_a_remap(self, gpu):
        self.node.set_vitals(gpu, {"remap_failed": True})

    async def fail_probes(self, gpu):
        self.node.fail_queries(gpu)
        self.failing_since.setdefault(gpu, self.now)

    async def leave_the_fabric(self, gpu):
        self.node.set_vitals(gpu, {"fabric_state": self.random.choice(["InProgress", "Failed"])})
        self.unregistered_since[gpu] = self.now

    async def kill_a_switch(self, _):
        self.node.write_kernel_log(FATAL_SXID)
        self.has_dead_switch = True

    async def hang_or_resume(self, _):
        if self.hung_since is None:
            self.node.hang()
            self.hung_since = self.now
        else:
            self.resume()

    def resume(self):
        if self.hung_since is not None:
            self.unregistered_since = dict.fromkeys(self.unregistered_since, self.now)
        self.node.resume()
        self.hung_since = None

    async def fail_or_mend_the_disk(self, _):
        self.is_disk_failing = not self.is_disk_failing

    async def wait(self, _):
        for _ in range(self.random.choice([1, 3, 7])):
            self.server.clock.advance(60)
            await self.check()

    # The operator.

    async def cordon(self, gpu):
        with contextlib.suppress(ApiError):
            await self.gpus.set_condition(gpu, condition("OperatorReady", False))
            self.cordoned.add(gpu)

    async def uncordon(self, gpu):
        with contextlib.suppress(ApiError):
            await self.gpus.remove_condition(gpu, "OperatorReady")
            self.cordoned.discard(gpu)

    async def reset(self, gpu):
        with contextlib.suppress(ApiError):
            async with self.gpus.released(gpu, force=True) as release:
                self.node.reset(gpu)
                self.uncured_xids.discard(gpu)
                self.failing_since.pop(gpu, None)
                if gpu in self.unregistered_since:
                    self.unregistered_since[gpu] = self.now
                release.report_reset()
                if self.random.random() < 0.3:
                    self.story.append("with an Xid after the reset")
                    await self.server.run_for(2)
                    await self.fatal_xid(gpu)
                    await self.server.settle()

    async def release_holds(self):
        """Does what the operator is told to do after damage to the database."""
        for gpu in sorted(self.cordoned):
            await self.cordon(gpu)
        for gpu in (await self.gpus.list()).items:
            await self.gpus.remove_condition(gpu.key, "database.OperatorReady")

    # The server.

    @contextlib.asynccontextmanager
    async def stopped(self):
        self.resume()  # The fake waits for its first round at a start.
        await self.server.stop()
        yield
        await self.server.start()
        # A wait that a failing disk could not store begins again.
        if self.is_disk_failing:
            self.failing_since = dict.fromkeys(self.failing_since, self.now)
            self.unregistered_since = dict.fromkeys(self.unregistered_since, self.now)

    async def restart(self, gpu):
        async with self.stopped():
            if self.random.random() < 0.3:
                self.story.append("with an Xid meanwhile")
                await self.fatal_xid(gpu)

    async def damage_the_database(self, _):
        async with self.stopped():
            files = sorted(path for path in self.database.parent.glob("state.db*") if path.suffix in DATA_SUFFIXES)
            for path in self.random.sample(files, self.random.randint(1, len(files))):
                self.story.append(path.name)
                with path.open("r+b") as file:
                    file.seek(self.random.randint(0, path.stat().st_size))
                    file.write(self.random.choice([bytes(4096), self.random.randbytes(16), b"\1"]))
        self.failing_since = dict.fromkeys(self.failing_since, self.now)
        self.unregistered_since = dict.fromkeys(self.unregistered_since, self.now)

    async def reboot(self, _, swapping=None):
        async with self.stopped():
            if swapping:
                self.put_in_a_new_gpu(swapping)
            self.node.reboot()
            for gpu in self.node.gpus:
                self.node.set_vitals(gpu, {"fabric_state": "Completed"})
            self.uncured_xids.clear()
            self.failing_since.clear()
            self.unregistered_since.clear()
            self.has_dead_switch = False

    async def swap(self, gpu):
        await self.reboot(None, swapping=gpu)

    def put_in_a_new_gpu(self, old):
        new = f"GPU-{uuid.UUID(int=self.random.getrandbits(128))}"
        self.node.gpus = self.node.gpus | {new: Hardware.FromString(self.node.gpus[old].SerializeToString())}
        self.node.vitals = self.node.vitals | {new: self.node.vitals[old]}
        self.node.readings = self.node.readings | {new: self.node.readings[old]}
        self.node.set_vitals(new, {"remap_failed": False})
        self.node.unplug(old)


EVENTS = {
    World.fatal_xid: 4,
    World.harmless_xid: 2,
    World.lose: 1,
    World.need_a_reset: 1,
    World.fail_a_remap: 0.5,
    World.fail_probes: 1.5,
    World.leave_the_fabric: 1.5,
    World.kill_a_switch: 0.7,
    World.hang_or_resume: 1.5,
    World.fail_or_mend_the_disk: 2,
    World.wait: 3,
    World.cordon: 2,
    World.uncordon: 2,
    World.reset: 4,
    World.restart: 4,
    World.damage_the_database: 1,
    World.reboot: 3,
    World.swap: 1,
}
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.simulation) for seed in range(3, 60))]


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_bad_gpu_is_offered_or_shown_ready_and_the_good_ones_return(seed, folder, monkeypatch):
    database = folder / "state.db"
    world = None
    commit = SqliteDisk.commit

    def commit_unless_full(*arguments, **options):
        if world and world.is_disk_failing:
            raise DiskError("database or disk is full")
        commit(*arguments, **options)

    monkeypatch.setattr(SqliteDisk, "commit", commit_unless_full)
    async with (
        FakeServer(f"--datastore-endpoint=sqlite://{database}", gpus=3, clock=FakeClock(frozen=True)) as server,
        server.kubelet() as kubelet,
        server.clientset() as clientset,
    ):
        world = World(server, kubelet, clientset.device_v1alpha1.gpus, database, seed)
        await world.check()
        for _ in range(30):
            await world.step()

        # A server that offered nothing would pass all of the above.
        world.is_disk_failing = False
        await world.reboot(None)
        await server.run_for(70)
        await world.release_holds()
        good = {gpu for gpu in world.node.gpus if not world.why_bad(gpu)}
        assert await world.in_service() == (good, good), ", ".join(world.story)
