import ast
import inspect
import re

import pytest
from prometheus_client import CollectorRegistry

from deviceapi.internal.codec.durations import seconds
from deviceapi_client.metrics import instrument
from deviceapi_fake import FakeClientset, FakeServer
from deviceapi_server.config.checks import DEFAULT_RULES, CheckRule
from deviceapi_server.node.health.checks import CHECKS
from deviceapi_server.node.health.xids import XidPolicy, action_for
from deviceapi_server.node.model.gpu_statistics import reading_statistics
from tests.support.processes import ROOT, run, run_async
from tests.support.releases import RELEASES
from tests.surface import public_names

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT).with_suffix("")).removeprefix("docs/")


SAMPLES = {f"{name_of(page)}-{n}": code for page in PAGES[1:] for n, code in enumerate(blocks(page, "python"), 1)}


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


def test_the_generated_reference_is_fresh():
    assert run("python", ROOT / "docs/generate.py", "--check").stderr == ""


def test_the_python_reference_has_every_public_name():
    text = (ROOT / "docs/reference/python.md").read_text()
    modules = re.findall(r"automodule:: (\S+)", text)
    names = [f"deviceapi_client.{name}" for name in re.findall(r"auto(?:class|exception|function):: (\S+)", text)]
    elsewhere = re.compile(r"\.v1alpha1\.|\.runtime\.|client\.(\w+Informer|\w+Lister|ObjectKey)$")
    missing = [name for name, _ in public_names() if name not in names and name.rpartition(".")[0] not in modules]
    assert [name for name in missing if not elsewhere.search(name)] == []


async def test_the_metrics_reference_has_the_codes_metrics():
    """The names that the code builds from tables are collected, and the rest are found in the source."""
    documented = set()
    for prefix, rows in re.findall(
        r"^\| `(device_api_\w*)` .*\n((?:\|.*\n)+)", (ROOT / "docs/reference/metrics.md").read_text(), re.MULTILINE
    ):
        documented |= {prefix + name for row in rows.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])}

    in_code = {f"device_api_{each.name}" for each in reading_statistics("node", {})}
    for path in (path for part in ("agent", "client", "controller", "server") for path in (ROOT / part).rglob("*.py")):
        source = path.read_text()
        in_code |= {f"device_api_{name}" for name in re.findall(r'\bStatistic\(\s*"(\w+)"', source)}
        in_code |= set(re.findall(r'(?:Counter|Gauge|Histogram|Family)\(\s*"(device_api_\w+)"', source))
    registry = CollectorRegistry()
    async with FakeClientset() as clientset:
        instrument(clientset, registry=registry)
        in_code |= {metric.name for metric in registry.collect()}
    assert {name.removesuffix("_total") for name in documented} == in_code


def test_every_page_is_in_the_sites_navigation():
    listed = {line for tree in blocks(ROOT / "docs/index.md", r"\{toctree\}") for line in tree.splitlines()}
    assert {name_of(page) for page in PAGES[1:]} - listed == {"index"}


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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_only_the_changelog_names_a_releases_commit(page):
    assert [commit for commit in RELEASES if commit in page.read_text()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
