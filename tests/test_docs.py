import ast
import inspect
import re

import pytest

from deviceapi.internal.codec.durations import seconds
from deviceapi_fake import FakeServer
from deviceapi_server.config.checks import DEFAULT_RULES, CheckRule
from deviceapi_server.config.settings import OPTIONS
from deviceapi_server.node.health.checks import CHECKS
from deviceapi_server.node.health.xids import XidPolicy, action_for
from tests.support.processes import ROOT, run, run_async
from tests.support.releases import RELEASES
from tests.surface import flags_in_help

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


SAMPLES = {f"{page.stem}-{number}": code for page in PAGES[1:] for number, code in enumerate(blocks(page, "python"), 1)}


@pytest.mark.parametrize("name", SAMPLES)
async def test_a_python_sample_runs(name, device_server, device_kubelet, monkeypatch, tmp_path):
    if "def test_" in SAMPLES[name]:
        (tmp_path / "test_sample.py").write_text(SAMPLES[name])
        assert "1 passed" in (await run_async("pytest", cwd=tmp_path)).stdout
        return
    monkeypatch.setenv("NVIDIA_DEVICE_API_TARGET", device_server.target)
    if "this_pod" in SAMPLES[name]:
        variables = {"NVIDIA_DEVICE_API_TARGET": device_server.target} | (await device_kubelet.admit("job")).envs
        done = await run_async("python", "-c", SAMPLES[name], **variables)
        assert done.stderr == ""
        assert (device_server.gpus[0] in done.stdout) is True
        return
    running = eval(compile(SAMPLES[name], name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    assert inspect.iscoroutine(running)
    await running


async def test_the_readmes_ten_lines_take_a_gpu_out_and_let_it_back(device_server, device_kubelet):
    (code,), names = blocks(PAGES[0], "python"), {}
    assert len(list(filter(None, code.splitlines()))) == 10
    exec(code.removesuffix("manager.run()\n"), names)
    async with names["manager"]:
        for _ in range(3):
            await device_server.inject_xid(0, 31)
        await device_server.settle()
        assert device_kubelet.allocatable() == 7
        device_server.clock.advance(600)
        await device_kubelet.wait_for_allocatable(8)


def test_the_readme_shows_what_the_demo_prints():
    assert blocks(PAGES[0], "text") == [run("python", ROOT / "examples/demo.py").stdout.lstrip()]


def test_the_quick_starts_controller_passes_its_test(tmp_path):
    for name in ("guard.py", "test_guard.py"):
        (tmp_path / name).write_text(*blocks(ROOT / "docs/quick-start.md", f"python {name}"))
    assert "1 passed" in run("pytest", "test_guard.py", cwd=tmp_path).stdout


async def test_the_sample_files_are_accepted(tmp_path):
    for name, page, language in (
        ("config.yaml", "configuration", "yaml"),
        ("checks.yaml", "health", "yaml"),
        ("mps.yaml", "mps", "yaml"),
        ("per-gpu.yaml", "per-gpu", "yaml"),
        ("node.yaml", "testing", "yaml"),
        ("r.proto", "new-kinds", "proto"),
    ):
        (tmp_path / name).write_text(*blocks(ROOT / f"docs/{page}.md", language))
    for name in ("config.yaml", "checks.yaml", "mps.yaml", "per-gpu.yaml"):
        done = await run_async(
            "device-apiserver", "--check-config", "--mps-root=/mps", f"--config-file={name}", cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
    assert len(FakeServer(profile=tmp_path / "node.yaml").gpus) == 3
    await run_async("device-codegen", "r.proto", "--out", "reservations", cwd=tmp_path)
    *_, rules = blocks(ROOT / "docs/new-kinds.md", "python notest")
    assert (
        await run_async("python", "-c", f"{rules}\nfrom reservations.client import SchedulingV1Client", cwd=tmp_path)
    ).stderr == ""


def test_the_flag_reference_matches_help():
    text = (ROOT / "docs/configuration.md").read_text()
    rows = [
        [re.findall(r"`(.*?)`", cell) for cell in line.split("|")[1:5]]
        for line in text.splitlines()
        if line.startswith("| `--")
    ]
    expected = [
        [[*each.flags], [*each.variables], [each.key] * bool(each.key), [each.default] * bool(each.default)]
        for each in OPTIONS.values()
    ]
    assert sorted(rows) == sorted(expected)
    ours = flags_in_help("device-apiserver")
    assert ours - {"--help"} <= set(re.findall(r"--[a-z-]+", text))
    assert flags_in_help("device-fake-server") - ours <= set(
        re.findall(r"--[a-z-]+", (ROOT / "docs/testing.md").read_text())
    )


def test_every_device_ctl_command_is_in_the_manual():
    commands = re.findall(
        r"^  (\w+) ", run("device-ctl", "--help").stdout.partition("Commands:")[2].partition("\n\n")[0], re.MULTILINE
    )
    assert len(commands) > 10
    assert [name for name in commands if f"`{name}" not in (ROOT / "docs/operating.md").read_text()] == []


def test_the_table_of_xids_is_the_codes():
    documented = {}
    for codes, outcome in re.findall(
        r"^\| ([\d, -]+) \| `?([\w ]+)`? \|$", (ROOT / "docs/health.md").read_text(), re.MULTILINE
    ):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", codes):
            documented |= dict.fromkeys(range(int(first), int(last or first) + 1), outcome)
    for code in range(1, 200):
        outcome = action_for(code) if XidPolicy((), ()).is_fault(code) else "Stays in service"
        assert documented.get(code, "CONTACT_SUPPORT") == outcome, code


def test_the_table_of_checks_is_the_codes():
    row = r"^\| `(\w+)` \|[^|]+\| `(\w+)` \| (\w+) \| (\w+) \| `(\w+)` \|$"
    rows = re.findall(row, (ROOT / "docs/health.md").read_text(), re.MULTILINE)
    assert [
        (name, CheckRule(action, seconds(wait), seconds(end)), advice) for name, action, wait, end, advice in rows
    ] == [(check.name, DEFAULT_RULES[check.name], check.action) for check in CHECKS]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_only_the_changelog_names_a_releases_commit(page):
    assert [commit for commit in RELEASES if commit in page.read_text()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
