"""What device-check makes of the place where it runs, before it starts a server."""

import pytest

from deviceapi_check._cli import _with_the_usual_roots
from deviceapi_check._memory import why_too_little_memory
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.host import driver_root

MIB = 2**20


@pytest.mark.parametrize("cgroup", ["/", "/kubepods/pod/container"])
@pytest.mark.parametrize(("limit", "is_refused"), [("max", False), (2048 * MIB, False), (1100 * MIB, True)])
def test_a_run_is_refused_where_it_could_get_its_container_killed(tmp_path, cgroup, limit, is_refused):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text(f"0::{cgroup}\n")
    own = tmp_path / f"cgroups{cgroup}"
    own.mkdir(parents=True)
    (own / "memory.max").write_text(f"{limit}\n")
    (own / "memory.stat").write_text(f"anon {100 * MIB}\nfile {900 * MIB}\n")

    reason = why_too_little_memory(tmp_path, tmp_path / "cgroups")

    assert ("leaves 1000 MiB" in reason) if is_refused else reason == ""


@pytest.mark.parametrize("root", ["/run/nvidia/driver", "/home/kubernetes/bin/nvidia"])
def test_with_no_flag_it_finds_a_driver_containers_root_and_gkes(tmp_path, root):
    libraries = tmp_path / root.lstrip("/") / "lib64"
    libraries.mkdir(parents=True)
    (libraries / "libnvidia-ml.so.1").touch()

    assert driver_root(_with_the_usual_roots(Settings(), tmp_path)).on_host == root
    assert driver_root(_with_the_usual_roots(Settings(driver_root="/mine"), tmp_path)).on_host == "/mine"
