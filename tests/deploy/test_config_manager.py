"""config-manager's side on the node. tests/e2e runs it against a real API server."""

import contextlib
import signal
import subprocess
import sys
import uuid

import pytest

from deviceapi.errors import Invalid
from deviceapi.internal.cluster.config_files import choose_config, signal_processes
from deviceapi.internal.cluster.config_switch import Switch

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


def test_a_server_that_is_still_starting_is_not_killed(tmp_path):
    with running(tmp_path, "import signal; print(flush=True); signal.pause()") as (name, server):
        server.stdout.readline()

        assert signal_processes(name, signal.SIGHUP) == 0
        assert signal_processes(name, signal.SIGTERM) == 1
        assert server.wait(10) == -signal.SIGTERM
