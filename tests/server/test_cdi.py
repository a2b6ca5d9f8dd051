"""What is found in a driver install of a real one's shape."""

import json
import os
import stat

import pytest

from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.edits import DeviceNode, Edits, Hook
from deviceapi_server.driver.files.host import HostFiles
from deviceapi_server.driver.files.interface import IncompleteSpec
from deviceapi_server.driver.files.specs import spec_path, write_spec
from tests.support.nvml import VERSION, compile_library

LIB = "/usr/lib/x86_64-linux-gnu"
OPERATORS_TOOLKIT = "/usr/local/nvidia/toolkit"
MOUNTED = [
    *(
        f"{LIB}/{name}.so.{VERSION}"
        for name in ("libcuda", "libnvcuvid", "libGLX_nvidia", "libnvidia-allocator", "vdpau/libvdpau_nvidia")
    ),
    f"{LIB}/libnvidia-nvvm70.so.4",
    f"{LIB}/libnvidia-egl-gbm.so.1.1.2",
    f"{LIB}/nvidia/xorg/nvidia_drv.so",
    f"{LIB}/nvidia/xorg/libglxserver_nvidia.so.{VERSION}",
    "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "/usr/share/nvidia/nvoptix.bin",
    "/etc/OpenCL/vendors/nvidia.icd",
    "/usr/bin/nvidia-smi",
    "/usr/bin/nvidia-cuda-mps-control",
    f"/lib/firmware/nvidia/{VERSION}/gsp_tu10x.bin",
    "/run/nvidia-fabricmanager/socket",
]
LEFT_OUT = [
    f"{LIB}/libc.so.6",
    f"{LIB}/libcuda.so.535.1",
    f"{LIB}/libGL.so",
    f"/usr/lib/i386-linux-gnu/libcuda.so.{VERSION}",
]


def touch(root, *paths):
    for path in paths:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (root / path[1:]).touch()


def files(root, **settings):
    return HostFiles(Settings(container_driver_root=str(root), driver_root="/run/nvidia/driver", **settings))


def links(edits):
    return {word for hook in edits.hooks if hook.name == "create-symlinks" for word in hook.arguments[1::2]}


def test_a_whole_install_is_mounted_from_its_place_on_the_host(tmp_path):
    touch(tmp_path, *MOUNTED, *LEFT_OUT, "/usr/share/vulkan/icd.d/nvidia_icd.json")
    edits = files(tmp_path).driver_edits(VERSION)
    expected = {path: path for path in MOUNTED} | {
        "/etc/vulkan/icd.d/nvidia_icd.json": "/usr/share/vulkan/icd.d/nvidia_icd.json"
    }
    assert {mount.path: mount.host_path.removeprefix("/run/nvidia/driver") for mount in edits.mounts} == expected
    assert [mount.path for mount in edits.mounts if "ro" not in mount.options] == ["/run/nvidia-fabricmanager/socket"]
    assert Hook("update-ldcache", ("--folder", LIB, "--folder", f"{LIB}/vdpau")) in edits.hooks
    assert links(edits) == {
        f"libcuda.so.1::{LIB}/libcuda.so",
        f"libGLX_nvidia.so.{VERSION}::{LIB}/libGLX_indirect.so.0",
        f"../libnvidia-allocator.so.1::{LIB}/gbm/nvidia-drm_gbm.so",
        f"libglxserver_nvidia.so.{VERSION}::{LIB}/nvidia/xorg/libglxserver_nvidia.so",
    }


def test_feature_flags_add_libraries_and_drop_sockets(tmp_path):
    touch(tmp_path, *MOUNTED, *LEFT_OUT)
    edits = files(
        tmp_path, cdi_feature_flags=("enable-explicit-driver-libraries", "disable-ipc-discoverer")
    ).driver_edits(VERSION)
    assert {mount.path for mount in edits.mounts} ^ set(MOUNTED) == {
        f"{LIB}/libGL.so",
        "/run/nvidia-fabricmanager/socket",
    }


def test_links_follow_the_soname_where_the_host_has_them(tmp_path):
    (source := tmp_path / "empty.c").write_text("int nothing;")
    touch(tmp_path, f"{LIB}/libcuda.so.{VERSION}")
    folder = tmp_path / LIB[1:]
    compile_library(source, folder / f"libnvidia-encode.so.{VERSION}", "libnvidia-encode.so.1")
    (folder / "libnvidia-encode.so.1").symlink_to(f"libnvidia-encode.so.{VERSION}")
    (folder / "libnvidia-encode.so").symlink_to("libnvidia-encode.so.1")
    assert links(files(tmp_path).driver_edits(VERSION)) == {
        f"libcuda.so.1::{LIB}/libcuda.so",
        f"libnvidia-encode.so.{VERSION}::{LIB}/libnvidia-encode.so.1",
        f"libnvidia-encode.so.1::{LIB}/libnvidia-encode.so",
    }


def test_a_merged_usr_gives_each_library_once_and_a_link_loop_is_passed_over(tmp_path):
    touch(tmp_path, f"{LIB}/libcuda.so.{VERSION}")
    (tmp_path / "lib").symlink_to("/usr/lib")
    (tmp_path / f"{LIB[1:]}/libloop.so.{VERSION}").symlink_to(f"libloop.so.{VERSION}")
    assert [mount.path for mount in files(tmp_path).driver_edits(VERSION).mounts] == [f"{LIB}/libcuda.so.{VERSION}"]


def test_libraries_in_an_unusual_folder_are_found_through_the_loaders_cache(tmp_path):
    touch(tmp_path, f"/opt/nv/libcuda.so.{VERSION}", "/etc/ld.so.cache")
    with pytest.raises(IncompleteSpec, match=f"no libcuda.so.{VERSION}"):
        files(tmp_path).driver_edits(VERSION)
    (tmp_path / "etc/ld.so.cache").write_bytes(b"glibc-ld.so.cache1.1\0libcuda.so.1\0/opt/nv/libcuda.so.1\0")
    assert files(tmp_path).driver_edits(VERSION).env == ["NVIDIA_CTK_LIBCUDA_DIR=/opt/nv"]


def test_an_install_without_cuda_is_incomplete(tmp_path):
    touch(tmp_path, f"{LIB}/libnvidia-ml.so.{VERSION}")
    with pytest.raises(IncompleteSpec, match="install the driver's compute libraries"):
        files(tmp_path).driver_edits(VERSION)


@pytest.mark.parametrize("path", ["/dev/nvidia0", "/dev/infiniband/uverbs0", "/run/nvidia-persistenced/socket"])
def test_the_fingerprint_shows_a_node_or_socket_that_comes_with_its_folder(tmp_path, path):
    polled = files(tmp_path)
    before = polled.fingerprint()
    assert polled.fingerprint() == before
    touch(tmp_path, path)
    assert polled.fingerprint() != before


def test_only_character_devices_count_as_nodes(tmp_path):
    touch(tmp_path, "/dev/nvidia-fs1")
    try:
        os.mknod(tmp_path / "dev/nvidia-fs0", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    except PermissionError:
        pytest.skip("making a device node needs root")
    assert files(tmp_path).device_nodes("/dev/nvidia-fs*") == [
        DeviceNode("/dev/nvidia-fs0", "/run/nvidia/driver/dev/nvidia-fs0", 0o600)
    ]


@pytest.mark.parametrize(
    ("path", "disabled", "arguments"),
    [
        ("/usr/bin/nvidia-ctk", (), [["nvidia-ctk", "hook", "a"], ["nvidia-ctk", "hook", "b"]]),
        ("/opt/nvidia-cdi-hook", ("a",), [["nvidia-cdi-hook", "b"]]),
        ("/opt/nvidia-cdi-hook", ("all",), []),
    ],
)
def test_hooks_follow_their_programs_name_and_can_be_disabled(path, disabled, arguments):
    assert [
        hook["args"] for hook in Edits(hooks=[Hook("a"), Hook("b")]).to_json(path, disabled).get("hooks", [])
    ] == arguments


def test_a_spec_is_replaced_in_one_step_and_only_when_it_differs(tmp_path):
    settings = Settings(cdi_root=str(tmp_path))
    path, inodes = spec_path(settings, "gpu"), []
    for name in ("a", "a", "b"):
        write_spec(settings, "gpu", {name: Edits(env=["A=b"])}, Edits())
        inodes.append(path.stat().st_ino)
    assert inodes[0] == inodes[1] != inodes[2]
    assert list(tmp_path.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    assert json.loads(path.read_text())["cdiVersion"] == "0.5.0"


def link(root, path, target):
    (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
    (root / path[1:]).symlink_to(target)


@pytest.mark.parametrize(
    ("driver_root", "expected"),
    [
        (
            "/",
            {
                "/usr/bin/nvidia-smi": "/usr/bin/nvidia-smi",
                "/lib/firmware/nvidia/1/gsp.bin": "/lib/firmware/nvidia/1/gsp.bin",
            },
        ),
        ("/run/driver", {"/lib/firmware/nvidia/1/gsp.bin": "/run/driver/usr/lib/firmware/nvidia/1/gsp.bin"}),
    ],
)
def test_no_mount_names_a_link_that_the_runtime_would_follow_out_of_the_driver_root(tmp_path, driver_root, expected):
    touch(tmp_path, f"{LIB}/libcuda.so.1", "/opt/smi", "/opt/cufile.json", "/usr/lib/firmware/nvidia/1/gsp.bin")
    link(tmp_path, "/usr/bin/nvidia-smi", "/opt/smi")
    link(tmp_path, "/etc/cufile.json", "/opt/cufile.json")
    link(tmp_path, "/lib", "/usr/lib")
    host = HostFiles(Settings(container_driver_root=str(tmp_path), driver_root=driver_root))
    assert {
        each.path: each.host_path for each in host.driver_edits("1").mounts if "libcuda" not in each.path
    } == expected
    (cufile,) = host.gds_mounts()
    assert cufile.host_path == {"/": "/etc/cufile.json", "/run/driver": "/run/driver/opt/cufile.json"}[driver_root]


def test_libraries_that_only_a_link_by_soname_leads_to_are_found(tmp_path):
    tesla = [f"{LIB}/nvidia/tesla-535/{name}.so.{VERSION}" for name in ("libcuda", "libnvcuvid")]
    touch(tmp_path, *tesla, stray := f"{LIB}/libnvidia-pkcs11.so.{VERSION}")
    link(tmp_path, f"{LIB}/libcuda.so.1", tesla[0])
    assert {mount.path for mount in files(tmp_path).driver_edits(VERSION).mounts} == {*tesla, stray}


@pytest.mark.parametrize(
    ("installed", "settings", "runs", "is_missing"),
    [
        ("/usr/bin/nvidia-ctk", {}, "/usr/bin/nvidia-ctk", False),
        ("/usr/local/bin/nvidia-ctk", {}, "/usr/local/bin/nvidia-ctk", False),
        (f"{OPERATORS_TOOLKIT}/nvidia-ctk", {}, f"{OPERATORS_TOOLKIT}/nvidia-ctk", False),
        (f"{OPERATORS_TOOLKIT}/nvidia-cdi-hook", {"cdi_hook_path": "/opt/hook"}, "/opt/hook", True),
        ("/usr/bin/other", {}, "/usr/bin/nvidia-ctk", True),
        ("/usr/bin/nvidia-ctk", {"cdi_hook_path": "/opt/hook"}, "/opt/hook", True),
        ("/usr/bin/other", {"cdi_disabled_hooks": ("all",)}, "/usr/bin/nvidia-ctk", False),
    ],
)
def test_the_hook_program_is_looked_for_on_the_host(tmp_path, installed, settings, runs, is_missing):
    touch(tmp_path, installed)
    hook = HostFiles(Settings(container_driver_root=str(tmp_path), **settings)).hook_program()
    assert hook.path == runs
    assert (f"run {runs}, which the host lacks" in hook.problem) == is_missing


@pytest.mark.parametrize("driver_root", ["/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"])
def test_the_hook_is_checked_whatever_the_driver_root_and_is_unverified_if_the_host_is_hidden(tmp_path, driver_root):
    def hook():
        return HostFiles(Settings(host_root=str(tmp_path), driver_root=driver_root)).hook_program()

    assert hook().is_unverified or hook().problem
    touch(tmp_path, "/usr/bin/other")
    assert "which the host lacks" in hook().problem
    touch(tmp_path, copied := "/var/lib/kubelet/plugins/compute-domain.nvidia.com/nvidia-cdi-hook")
    assert hook() == (copied, "", False)


def test_the_gpu_operators_hook_program_is_noticed_and_used_until_the_host_has_its_own(tmp_path):
    host = HostFiles(Settings(container_driver_root=str(tmp_path), device_list_strategies=("cdi-cri",)))
    assert host.hook_program().problem

    # Each program is preferred to those before it.
    for program in (f"{OPERATORS_TOOLKIT}/nvidia-ctk", f"{OPERATORS_TOOLKIT}/nvidia-cdi-hook", "/bin/nvidia-ctk"):
        before = host.fingerprint()
        touch(tmp_path, program)
        assert host.fingerprint() != before
        assert host.hook_program().path == program
        assert not host.hook_program().problem
