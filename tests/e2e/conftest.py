import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.e2e.driver_root import DriverRoots
from tests.e2e.lab import IMAGE, NODE_LAB, REBOOT_SENTINEL, Lab


@pytest.fixture(scope="package")
def shared_lab():
    """It ends with this folder's tests, since even an idle lab takes CPU from the tests that follow."""
    subprocess.run([NODE_LAB, "install"], check=True, timeout=400)
    # Not pytest's own folder, whose name may be too long for the sockets below it.
    with tempfile.TemporaryDirectory(prefix="lab-") as folder:
        lab = Lab(Path(folder))
        lab.control("up")
        try:
            yield lab
        finally:
            lab.control("down")


@pytest.fixture(scope="session")
def image_archive(tmp_path_factory, worker_id):
    """One for all of xdist's workers, though each has a lab of its own."""
    folder = tmp_path_factory.getbasetemp()
    return (folder if worker_id == "master" else folder.parent) / "image.tar"


@pytest.fixture(scope="package", autouse=True)
def image_build(request, image_archive):
    """Runs beside the tests that need no image, which mostly wait."""
    if not any("image" in test.fixturenames for test in request.session.items):
        yield None
        return
    shared_lab = request.getfixturevalue("shared_lab")  # Tests that need no lab must not start one.
    command = [NODE_LAB.with_name("build-image"), sys.executable, IMAGE, image_archive]
    with (
        (shared_lab.folder / "log/image.log").open("w") as log,
        subprocess.Popen(["timeout", "500", *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log) as build,
    ):
        yield build
        build.terminate()


@pytest.fixture(scope="package")
def image(shared_lab, image_build, image_archive):
    assert image_build.wait() == 0, (shared_lab.folder / "log/image.log").read_text()
    shared_lab.run("ctr", "-n", "k8s.io", "images", "import", image_archive)
    return IMAGE


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    # pytest shows this only for a test that failed.
    print(shared_lab.run("kubectl", "get", "pods,events", "--all-namespaces"))
    print(shared_lab.run("sh", "-c", "tail -n 30 /var/log/containers/* || true"))
    shared_lab.clear()


@pytest.fixture
def no_repair_leftovers(lab):
    yield
    lab.run("kubectl", "delete", "leases,poddisruptionbudgets", "-n", "gpus", "--all")
    lab.run("kubectl", "delete", "poddisruptionbudgets", "--all")
    lab.run("rm", "-f", REBOOT_SENTINEL, REBOOT_SENTINEL.with_name(f".{REBOOT_SENTINEL.name}.suspended"))


@pytest.fixture
def driver_roots(lab):
    with tempfile.TemporaryDirectory(dir=lab.folder) as folder:
        roots = DriverRoots(lab, Path(folder))
        yield roots
        roots.remove()


@pytest.fixture
def helm(lab):
    """Runs a verb for the release `gpus`, with these values."""
    yield lambda verb, chart, *flags, **values: lab.run(
        "helm", verb, "gpus", chart, "-n", "gpus", *flags, "-f-", input=json.dumps(values)
    )
    lab.run("helm", "uninstall", "gpus", "-n", "gpus", "--ignore-not-found", "--no-hooks")
