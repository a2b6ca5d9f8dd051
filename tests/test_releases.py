"""Holds the promise to users: what a release's docs show keeps working, and its database opens whole."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.installs import build_wheel, install
from tests.support.processes import BIN, run, run_async
from tests.support.releases import RELEASES, unpack_release

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]

# Uses a generated package as docs/new-kinds.md shows: typed verbs, a custom method, and informers.
USES_WIDGETS = """
import asyncio

import widgets
from deviceapi.errors import Unimplemented
from deviceapi.v1alpha1 import Condition, ObjectMeta
from deviceapi_client import Clientset, InformerFactory
from widgets.client import WidgetsV1Client, WidgetsV1Informers


async def main():
    async with Clientset() as clientset, InformerFactory(clientset) as informers:
        typed = WidgetsV1Client(clientset).widgets("a")
        await typed.create(widgets.Widget(metadata=ObjectMeta(name="one"), spec=widgets.WidgetSpec(limit=3)))
        await typed.set_condition("one", Condition(type="Ready", status="True"))
        await typed.patch("one", {"spec": {"url": "there"}})
        await typed.wait_for("one", condition="Ready")
        try:
            await typed.spin("one", widgets.Part())
        except Unimplemented as error:
            print(str(error).rpartition(": ")[2])
        informer = WidgetsV1Informers(informers).widgets
        await informer.wait_for_sync()
        print([(str(each.key), each.spec.limit, each.spec.url) for each in informer.lister.list()])


asyncio.run(main())
"""


# The healthy GPUs that each release's demo reports, step by step.
DEMO_COUNTS = {"2147a29": ["4", "3", "4"], "82cba80": ["3", "4"]}


class Release(NamedTuple):
    tree: Path
    programs: Path


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    tree = unpack_release(request.param, folder)
    wheel = build_wheel(tree, folder)
    return Release(tree, install(folder / "venv", "--constraint", tree / "constraints.txt", f"{wheel}[codegen]"))


@pytest.fixture(scope="module")
def generated(release, tmp_path_factory):
    """A folder with the packages `widgets` and `reservations`, as the release's generator wrote them."""
    folder = tmp_path_factory.mktemp("generated")
    protos = {"widgets": "tests/codegen/widget.proto", "reservations": "examples/new_kind/reservation.proto"}
    for package, proto in protos.items():
        shutil.copy(release.tree / proto, folder)
        done = run(release.programs / "device-codegen", Path(proto).name, "--out", package, cwd=folder)
        assert done.returncode == 0, done.stderr
    return folder


async def output_of(processes, program, *arguments, **variables):
    done = await run_async(program, *arguments, NVIDIA_DEVICE_API_TARGET=processes.target, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python_samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_its_examples_pass_their_own_tests(release):
    done = run("pytest", "examples", cwd=release.tree)
    assert done.returncode == 0, done.stdout
    assert re.search(r"= \d+ passed in", done.stdout), done.stdout


def test_its_demo_runs(release):
    done = run("python", release.tree / "examples/demo.py")
    assert done.returncode == 0
    assert done.stderr == ""
    assert re.findall(r"(\d) of 4", done.stdout) == DEMO_COUNTS[release.tree.name]


def test_each_of_its_examples_can_be_imported(release):
    modules = [path.stem for path in (release.tree / "examples").glob("*.py")]
    done = run("python", "-c", f"import {', '.join(modules)}", cwd=release.tree / "examples")
    assert done.returncode == 0
    assert done.stderr == ""


async def test_its_example_programs_work_with_todays_server(release, generated, processes):
    python = BIN / "python"
    examples = release.tree / "examples"
    await processes.fake("--gpus=2", "--kind=reservations", PYTHONPATH=str(generated))
    assert (await output_of(processes, python, examples / "basic_client.py")).endswith("without it, ready: True\n")
    reserved = await output_of(processes, python, examples / "new_kind/reserve.py", PYTHONPATH=str(generated))
    assert reserved == "team-a/tonight 2 4:00:00 Granted\n"

    daemon = processes.start(python, examples / "streaming_daemon.py")
    await daemon.logs("watching Gpu")
    processes.start(python, "-c", *python_samples(release.tree / "README.md"))
    for _ in range(3):
        await processes.inject("xid", "0", "31")
    await daemon.logs("ready: False")


async def test_a_package_that_its_generator_wrote_is_served_and_called(generated, processes):
    python = BIN / "python"
    await processes.fake("--kind=widgets", PYTHONPATH=str(generated))
    assert (await output_of(processes, python, "-c", USES_WIDGETS, PYTHONPATH=str(generated))).splitlines() == [
        "this server's binding of Widget does not define spin",
        "[('a/one', 3, 'there')]",
    ]


def test_a_package_that_its_generator_wrote_says_to_regenerate_once_the_format_changes(generated):
    program = "import deviceapi.runtime, deviceapi.v1alpha1; deviceapi.runtime.CODE_FORMAT += 1; import widgets"
    done = run("python", "-c", program, cwd=generated)
    assert done.returncode == 1
    assert done.stderr.endswith("regenerate it with the installed device-codegen\n")


async def test_a_database_that_it_was_killed_over_opens_whole(release, generated, processes):
    path = {"PYTHONPATH": str(generated)}
    flags = ["--gpus=3", "--kind=widgets", "--kubelet-socket=", "--node-name=here"]

    async def ctl(command):
        return await output_of(processes, release.programs / "device-ctl", "--kind=widgets", *command.split(), **path)

    async def stored():
        """As the release's schema shows it, so that fields added since make no difference."""
        objects = [
            each for kind in ("gpus", "widgets") for each in json.loads(await ctl(f"get {kind} -ojson"))["items"]
        ]
        for each in objects:
            del each["metadata"]["resourceVersion"]
        return objects

    released = processes.start(release.programs / "device-fake-server", *processes.flags, *flags, **path)
    await released.logs("export NVIDIA_DEVICE_API_TARGET")
    await output_of(processes, release.programs / "python", "-c", USES_WIDGETS, **path)
    await output_of(processes, release.programs / "device-fake-server", "inject", "xid", "1", "48")
    await ctl("cordon 0 --reason fan")
    before = await stored()
    released.kill()
    await released.ends()
    assert Path(f"{processes.database}-wal").stat().st_size > 0

    await processes.fake(*flags, **path)
    assert await stored() == before
    assert [line.split()[2] for line in (await ctl("get gpus --no-headers")).splitlines()] == ["False", "False", "True"]
    assert (await ctl("uncordon 0")).endswith(" uncordoned\n")


@pytest.mark.parametrize("release", RELEASES[-1:], indirect=True)
async def test_a_rollback_keeps_faults_and_cordons_and_a_return_finds_the_history(release, processes):
    flags = ["--gpus=3", "--kubelet-socket=", "--node-name=here"]

    async def ctl(command, programs=BIN):
        return await output_of(processes, programs / "device-ctl", *command.split())

    async def column(command, number, programs=BIN):
        return [line.split()[number] for line in (await ctl(f"{command} --no-headers", programs)).splitlines()]

    today = await processes.fake(*flags)
    await processes.inject("xid", "1", "48")
    await ctl("cordon 0 --as team")
    today.terminate()
    await today.ends()

    released = processes.start(release.programs / "device-fake-server", *processes.flags, *flags)
    await released.logs("export NVIDIA_DEVICE_API_TARGET")
    assert await column("get gpus", 2, release.programs) == ["False", "False", "True"]
    await ctl("clear 1", release.programs)
    released.terminate()
    await released.ends()

    await processes.fake(*flags)
    assert await column("get gpus", 2) == ["False", "True", "True"]
    assert await column("events", 3) == ["XidError", "Cordoned", "Cleared"]
