import asyncio
import re
import signal
import textwrap
import urllib.error
import urllib.request

import pytest

from deviceapi import errors
from deviceapi.owners import set_owner
from deviceapi.v1alpha1 import Gpu, GpuNode
from deviceapi_client import Manager, Result, TerminalError, predicates, run_command
from deviceapi_fake import FakeClientset, FakeServer, expect_crashes
from tests.support.helpers import plain_gpu, ready, statuses, until

pytestmark = [pytest.mark.device_server(gpus=1), pytest.mark.usefixtures("loop_errors")]

FINALIZER = "example.com/clean-up"


@pytest.fixture
def manager():
    return Manager("agent")


def test_one_manager_runs_on_any_number_of_servers_and_loops(manager):
    seen = []

    @manager.reconciler(Gpu)
    async def note(gpu):
        seen.append(gpu.metadata.name)
        return Result(requeue_after=60)

    async def run(count):
        seen.clear()
        async with FakeServer(gpus=count) as server, manager:
            await server.run_for(61)
            assert sorted(seen) == sorted(server.gpus * 2)

    for count in (2, 1, 3):
        asyncio.run(run(count))


async def test_a_timer_keeps_its_rate_skips_turns_and_outlives_errors(manager, device_server, caplog):
    clock, runs, has_ended = device_server.clock, [], asyncio.Event()
    began = clock.monotonic()

    @manager.every(10)
    async def tick():
        runs.append(round(clock.monotonic() - began))
        if len(runs) == 2:
            await has_ended.wait()
        if len(runs) in (3, 4):
            clock.advance(4)
            raise (TerminalError if len(runs) == 3 else errors.Conflict)("a slow failure")

    async with manager:
        await device_server.settle()
        clock.advance(10)
        await until(lambda: len(runs) == 2)
        clock.advance(25)
        await device_server.reload()  # Many turns of the loop, in which a third run could start.
        has_ended.set()
        await device_server.run_for(30)
    assert runs == [0, 10, 40, 50, 60]
    assert [record.levelname for record in caplog.records if "a slow failure" in record.message] == ["ERROR"] * 2


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "15", print])
def test_a_timer_needs_a_period(manager, seconds):
    with pytest.raises(ValueError, match="number of seconds"):
        manager.every(seconds)


async def test_an_owner_is_reconciled_when_what_it_owns_goes(manager, device_server, gpus):
    children = manager.informers.informer_for(Gpu).lister

    @manager.reconciler(Gpu, label_selector="parent", owns=Gpu)
    async def keep_a_child(parent):
        if not children.get("child"):
            set_owner(child := plain_gpu("child"), parent)
            await manager.clientset.device_v1alpha1.gpus.create(child)

    async with manager:
        await gpus.create(plain_gpu("a", parent=""))
        await device_server.settle()
        first = await gpus.get("child")
        await gpus.delete("child")
        await device_server.settle()
        assert (await gpus.get("child")).metadata.uid != first.metadata.uid
        await gpus.delete("a")
        await device_server.settle()
    assert len((await gpus.list()).items) == 1


async def test_clean_up_is_not_lost_to_downtime_a_selector_a_predicate_or_an_error(manager, device_server, gpus):
    calls, outcomes = [], [None, Result(requeue_after=5), OSError("not yet")]

    @manager.reconciler(Gpu, label_selector="ticket", finalizer=FINALIZER, predicates=[predicates.labels_changed])
    async def work(ticket):
        calls.append((ticket.metadata.name, ticket.metadata.finalizers, bool(ticket.metadata.deletion_timestamp)))
        outcome = outcomes.pop() if ticket.metadata.deletion_timestamp and outcomes else None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    with expect_crashes(OSError):
        async with manager:
            for name in "ab":
                await gpus.create(plain_gpu(name, ticket=""))
            await device_server.settle()
            await gpus.patch("a", {"metadata": {"labels": {"ticket": None}}})
            await gpus.delete("a")
            await device_server.run_for(6)
        assert calls == [("a", [FINALIZER], False), ("b", [FINALIZER], False), *[("a", [FINALIZER], True)] * 3]

        calls.clear()
        await gpus.delete("b")
        async with manager:
            await device_server.settle()
    assert calls == [("b", [FINALIZER], True)]
    assert [gpu.metadata.finalizers for gpu in (await gpus.list()).items] == [[]], "the unselected GPU never got it"


async def test_a_lost_finalizer_is_added_again_and_no_wait_holds_a_deletion_up(manager, device_server, gpus):
    @manager.reconciler(Gpu, label_selector="ticket", finalizer=FINALIZER, predicates=[predicates.generation_changed])
    async def work(ticket):
        await manager.has_lasted(ticket, "Idle", True, 3600)

    async with manager:
        await gpus.create(plain_gpu("a", ticket=""))
        await device_server.settle()
        await gpus.remove_finalizer("a", FINALIZER)
        await device_server.settle()
        assert (await gpus.get("a")).metadata.finalizers == [FINALIZER]
        await gpus.delete("a")
        await device_server.settle()
    assert len((await gpus.list()).items) == 1


async def test_what_could_never_work_is_refused(manager):
    manager.reconciler(Gpu, finalizer=FINALIZER)
    with pytest.raises(ValueError, match="another reconciler has the finalizer"):
        manager.reconciler(Gpu, label_selector="other", finalizer=FINALIZER)
    with pytest.raises(ValueError, match="can have no finalizer"):
        manager.reconciler(GpuNode, finalizer=FINALIZER)
    with pytest.raises(RuntimeError, match="use a FakeServer"):
        async with FakeClientset(), manager:
            pass


async def test_a_wait_outlasts_a_restart_and_begins_anew_with_any_other_state(manager, device_server, gpus):
    (name,), acted = device_server.gpus, []

    @manager.reconciler(Gpu)
    async def judge(gpu):
        is_hot = {"yes": True, "no": False}.get(gpu.metadata.labels.get("hot"))
        if await manager.has_lasted(gpu, "Hot", is_hot, 60):
            acted.append(is_hot)

    async def run(hot, seconds):
        await gpus.patch(name, {"metadata": {"labels": {"hot": hot}}})
        async with manager:
            await device_server.run_for(seconds)
        return acted

    assert await run("yes", 59) == []
    assert await run("unknown", 70) == []
    assert await run("yes", 40) == []
    assert await run("yes", 19) == []
    assert await run("yes", 2) == [True]
    assert await run("no", 61) == [True, False]
    gpu = await gpus.get(name)
    assert statuses(gpu)["Hot"] == "False"
    assert ready(gpu).status == "True"
    with pytest.raises(ValueError, match="does not end in Ready"):
        await manager.has_lasted(gpu, "ThermalReady", False, 60)


async def test_a_lifespan_surrounds_the_work_and_its_failure_ends_the_manager(manager, device_server):
    steps, must_fail = [], asyncio.Event()

    async def fail():
        await must_fail.wait()
        raise OSError("the part died")

    @manager.lifespan
    async def hold():
        steps.append("open")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(fail())
                yield
        finally:
            steps.append("close")

    @manager.every(1000)
    async def work():
        steps.append("work")
        must_fail.set()

    with pytest.RaisesGroup(OSError):
        async with manager:
            await asyncio.Event().wait()
    assert steps == ["open", "work", "close"]


async def test_a_command_in_one_string_is_refused():
    with pytest.raises(TypeError, match="a list of words"):
        await run_command("true --quietly")


async def test_a_cancelled_command_takes_its_children_with_it(folder):
    assert await run_command(["sh", "-c", 'exit "$CODE"'], CODE="7") == 7
    running = asyncio.create_task(run_command(["sh", "-c", 'sleep 100 & echo $! > "$OUT"; wait'], OUT=f"{folder}/pid"))
    pid = await until(lambda: (folder / "pid").exists() and (folder / "pid").read_text().strip())
    running.cancel()
    await asyncio.wait([running])

    def has_ended():
        try:
            return (folder / f"/proc/{pid}/stat").read_text().split()[2] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True

    await until(has_ended)


def start_agent(processes, body, **variables):
    head = "import asyncio\nfrom deviceapi.v1alpha1 import Gpu\nfrom deviceapi_client import Manager\n"
    return processes.start("python", "-c", f"{head}{textwrap.dedent(body)}\nmanager.run()", **variables)


@pytest.mark.parametrize(("grace", "signals"), [(0.1, [signal.SIGTERM]), (1000, [signal.SIGINT, signal.SIGINT])])
async def test_a_signal_ends_an_open_release_and_the_process(processes, device_server, gpus, grace, signals):
    agent = start_agent(
        processes,
        f"""
        manager = Manager("repair", grace={grace})

        @manager.reconciler(Gpu)
        async def repair(gpu):
            async with manager.clientset.device_v1alpha1.gpus.released(gpu.key, force=True):
                print("released", flush=True)
                await asyncio.Event().wait()
        """,
        NVIDIA_DEVICE_API_TARGET=device_server.target,
    )
    await agent.logs("released")
    for number in signals:
        agent.send_signal(number)
        await agent.logs("INFO repair is stopping")

    assert await agent.ends() == 0, agent.log
    assert not (await gpus.get(device_server.gpus[0])).status.releases
    assert "Traceback" not in agent.log


async def test_probes_and_metrics_follow_the_server(processes, device_server):
    await device_server.stop()
    body = """
        manager = Manager("agent", metrics_bind_address="127.0.0.1:0")

        @manager.reconciler(Gpu)
        async def look(gpu):
            pass
    """
    agent = start_agent(processes, body, NVIDIA_DEVICE_API_TARGET=device_server.target)
    await agent.logs("agent has started")
    port = re.search(r"on port (\d+)", agent.log)[1]

    def get(path):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}") as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    assert get("healthz")[0] == 200
    assert get("readyz")[0] == 503
    await device_server.start()
    await until(lambda: get("readyz")[0] == 200)
    assert 'controller="look"' in get("metrics")[1]
    await device_server.stop()
    await until(lambda: get("readyz")[0] == 503)

    rival = start_agent(processes, body.replace(":0", f":{port}"))
    assert await rival.ends() == 1
    assert rival.log.startswith(f"agent: cannot serve metrics on 127.0.0.1:{port}")


async def test_an_informer_that_the_server_refuses_ends_the_manager_with_that_error(manager, device_server):
    @manager.reconciler(Gpu)
    async def look(gpu):
        pass

    device_server.fail_calls("*", errors.Invalid("refused"), times=100)
    with pytest.raises(errors.Invalid, match="refused"):
        async with manager:
            await asyncio.Event().wait()
