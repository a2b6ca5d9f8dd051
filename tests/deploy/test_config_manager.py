"""config-manager's side on the node. tests/e2e runs it against a real API server."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import uuid

import pytest

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.config_files import choose_config, signal_processes
from deviceapi.internal.cluster.config_switch import Switch
from deviceapi_fake._cluster_store import Key
from tests.support.helpers import create_in_cluster, until

READS_ON_SIGNAL = """
import asyncio, pathlib, signal, sys

def show():
    print(pathlib.Path(sys.argv[1]).read_text(), flush=True)

loop = asyncio.new_event_loop()
loop.add_signal_handler(signal.SIGHUP, show)
show()
loop.run_forever()
"""


def config_map(folder, *names):
    """Laid out as the kubelet does it."""
    (folder / "..version").mkdir(parents=True)
    (folder / "..data").symlink_to("..version")
    for name in names:
        (folder / "..data" / name).write_text(name)
        (folder / name).symlink_to(f"..data/{name}")
    return folder


@contextlib.contextmanager
def running(folder, source, *arguments):
    script = folder / f"server-{uuid.uuid4().hex}"  # No other process has this name.
    script.write_text(source)
    with subprocess.Popen([sys.executable, script, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield script.name, process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("names", "label", "default", "fallbacks", "chosen"),
    [
        (["a", "b"], "b", "a", [], "b"),
        (["a", "b"], "", "a", ["empty"], "a"),
        (["a", "default"], "", "", ["single", "named"], "default"),
        (["a"], "", "", ["named", "single"], "a"),
        (["a", "b"], "", "", ["named", "single", "empty"], ""),
    ],
)
def test_the_label_beats_the_default_which_beats_the_fallbacks(tmp_path, names, label, default, fallbacks, chosen):
    assert choose_config(config_map(tmp_path, *names), label, default, fallbacks).read_text() == chosen


@pytest.mark.parametrize(
    ("names", "label", "default", "message"),
    [
        (["a"], "b", "a", "the node's label names the config 'b', and there is only a"),
        (["a"], "", "../a", "the default names the config '../a'"),
        (["a", "b"], "", "", "no label, default or fallback chooses among a, b"),
        ([], "", "", "holds no config"),
    ],
)
def test_a_missing_key_is_an_error(tmp_path, names, label, default, message):
    with pytest.raises(Invalid, match=message):
        choose_config(config_map(tmp_path, *names), label, default, ["named", "single"])


def test_the_server_hears_of_a_new_label_and_of_an_edit(tmp_path):
    configs, link = config_map(tmp_path / "configs", "a", "b"), tmp_path / "config.yaml"
    Switch(configs, link, "a", [], False, signal.SIGHUP, "").follow("")
    with running(tmp_path, READS_ON_SIGNAL, link) as (name, server):
        assert server.stdout.readline() == "a\n"
        switch = Switch(configs, link, "a", [], True, signal.SIGHUP, name)
        first_link = link.lstat()
        switch.follow("a")
        assert link.lstat().st_ino == first_link.st_ino

        switch.follow("b")
        assert server.stdout.readline() == "b\n"

        (configs / "b").write_text("edited")
        switch.follow("b")
        assert server.stdout.readline() == "edited\n"

        with pytest.raises(Invalid):
            switch.follow("c")
        assert link.read_text() == "edited"


@pytest.fixture
def config_manager(cluster_api, tmp_path):
    """The command line of a config-manager for the node n1, whose configs are a, the default, and b."""
    configs = config_map(tmp_path / "configs", "a", "b")
    return [
        *(sys.executable, "-c", "from deviceapi_deploy._config_manager import main; main()"),
        *(f"--kubeconfig={cluster_api.kubeconfig}", "--node-name=n1", "--send-signal=false", "--default-config=a"),
        *(f"--config-file-srcdir={configs}", f"--config-file-dst={tmp_path}/config.yaml"),
    ]


async def test_config_manager_follows_the_label_through_an_outage_and_a_misspelling(
    cluster_api, config_manager, tmp_path
):
    node = Key("nodes", "", "n1")
    link = tmp_path / "config.yaml"
    log = tmp_path / "log"

    def label(value):
        labels = {"nvidia.com/device-plugin.config": value}
        cluster_api.store.patch(node, {"metadata": {"labels": labels}}, of_status=False)

    with log.open("w") as stderr:
        process = await asyncio.create_subprocess_exec(*config_manager, stderr=stderr)
    try:
        await until(lambda: "there is no node 'n1'; check NODE_NAME" in log.read_text())
        create_in_cluster(cluster_api, node)
        await until(lambda: link.exists() and link.read_text() == "a")

        cluster_api.failing_with = 503
        cluster_api.end_watches()
        await until(lambda: "answers 503" in log.read_text())
        label("b")
        cluster_api.failing_with = None
        await until(lambda: link.read_text() == "b")

        label("misspelt")
        await until(lambda: "Keeping the current config" in log.read_text())
        assert link.read_text() == "b"
    finally:
        process.terminate()
        code = await process.wait()
    assert code == 0
    assert "Traceback" not in log.read_text()


async def test_config_manager_ends_if_it_may_not_read_the_node(cluster_api, config_manager):
    cluster_api.failing_with = 403
    process = await asyncio.create_subprocess_exec(*config_manager, stderr=subprocess.PIPE)
    _, message = await process.communicate()
    assert process.returncode == 1
    assert message == b"config-manager: the fake cluster answers 403\n"


def test_a_server_that_is_still_starting_is_not_killed(tmp_path):
    with running(tmp_path, "import signal; print(flush=True); signal.pause()") as (name, server):
        server.stdout.readline()

        assert signal_processes(name, signal.SIGHUP) == 0
        assert signal_processes(name, signal.SIGTERM) == 1
        assert server.wait(10) == -signal.SIGTERM
