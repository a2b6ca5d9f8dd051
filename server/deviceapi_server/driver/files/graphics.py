"""Finds the driver's files for EGL, Vulkan, OpenCL, OptiX and X."""

import os
import posixpath

from deviceapi.internal.driver_roots import LIBRARY_FOLDERS
from deviceapi_server.driver.files.edits import Edits, Mount, symlinks_hook
from deviceapi_server.driver.files.root import Root

_CONFIG_FOLDERS = ("/etc", "/usr/local/share", "/usr/share")
_CONFIGS = (
    "glvnd/egl_vendor.d/10_nvidia.json",
    "egl/egl_external_platform.d/09_nvidia_wayland2.json",
    "egl/egl_external_platform.d/10_nvidia_wayland.json",
    "egl/egl_external_platform.d/15_nvidia_gbm.json",
    "nvidia/nvoptix.bin",
    "OpenCL/vendors/nvidia.icd",
    "X11/xorg.conf.d/10-nvidia.conf",
    "X11/xorg.conf.d/nvidia-drm-outputclass.conf",
)
# These go under /etc in the container, wherever the host keeps them.
_VULKAN_CONFIGS = (
    "vulkan/icd.d/nvidia_icd.json",
    f"vulkan/icd.d/nvidia_icd.{os.uname().machine}.json",
    "vulkan/icd.d/nvidia_layers.json",
    "vulkan/implicit_layer.d/nvidia_layers.json",
)
_X_ROOTS = ("/usr/lib/xorg", "/usr/lib64/xorg", "/usr/X11R6/lib", "/usr/X11R6/lib64")
_X_MODULES = ("modules/drivers", "modules/extensions", "modules/updates/drivers", "modules/updates/extensions")


def graphics_edits(root: Root, version: str, folders: list[str]) -> Edits:
    def libraries(pattern: str) -> list[str]:
        return list(dict.fromkeys(map(root.resolve, root.find_in((*LIBRARY_FOLDERS, *folders), pattern))))

    x_folders = [f"{folder}/nvidia/xorg" for folder in folders]
    x_roots = [*(f"{folder}/xorg" for folder in folders), *_X_ROOTS]
    x_folders += [f"{base}/{module}" for base in x_roots for module in _X_MODULES]
    x_driver = root.first(x_folders, "nvidia_drv.so")
    glx_server = root.first(x_folders, f"libglxserver_nvidia.so.{version}")
    producers = libraries(f"libnvidia-vulkan-producer.so.{version}")

    paths = [path for name in ("gbm", "wayland", "wayland2") for path in libraries(f"libnvidia-egl-{name}.so.*.*")]
    paths += [*producers, *filter(None, (x_driver, glx_server))]
    paths += [path for name in _CONFIGS for path in root.find_in(_CONFIG_FOLDERS, name)]
    mounts = root.mounts(paths)
    for name in _VULKAN_CONFIGS:
        found = root.first((*_CONFIG_FOLDERS, "/"), name)
        if found and (source := root.host_source(found)):
            mounts.append(Mount(f"/etc/{name}", source))

    links = [
        f"../libnvidia-allocator.so.1::{posixpath.dirname(path)}/gbm/nvidia-drm_gbm.so"
        for path in libraries(f"libnvidia-allocator.so.{version}")
    ]
    for path in filter(None, (*producers, glx_server)):
        links.append(f"{posixpath.basename(path)}::{path.removesuffix(f'.{version}')}")
    return Edits(mounts=mounts, hooks=symlinks_hook(links))
