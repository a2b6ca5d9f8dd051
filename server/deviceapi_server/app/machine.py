"""Bundles the server's access to the host, so that the fake server can swap it for a simulation."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.interface import NodeFiles
from deviceapi_server.driver.interface import Driver, SetTimeSlice
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.driver.kernel_log import KernelLog
from deviceapi_server.driver.kmsg import DEVICE, KmsgReader, device_opens
from deviceapi_server.driver.rdma.interface import Network
from deviceapi_server.driver.rdma.sysfs import host_network
from deviceapi_server.driver.syslog import SyslogReader, read_all
from deviceapi_server.labels.host import MACHINE_TYPE_FILE, HostLabels, read_host
from deviceapi_server.node.holders.kubelet import Kubelet
from deviceapi_server.node.model.lost_state import verdict_of
from deviceapi_server.store.backup import BackedUpDisk
from deviceapi_server.store.disk import Disk


class Machine(NamedTuple):
    """The server's interfaces to the host: the driver, its files, the kubelet, the disk, the log and the NICs."""

    driver: Driver
    files_for: Callable[[Settings], NodeFiles]
    boot_id: str
    kubelet: Kubelet
    plugins_folder: Path | None
    """The folder to search for competing device plugins."""
    registry: Path | None
    """The kubelet's plugin registry, where DRA drivers have their sockets. Ours goes there too."""
    disk: Disk | None
    kernel_log: KernelLog | None
    host_labels: Callable[[], HostLabels]
    network: Network
    set_time_slice: SetTimeSlice


def kernel_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def database(settings: Settings) -> Disk | None:
    return BackedUpDisk(settings.datastore, verdict_of) if settings.datastore else None


def kernel_log_reader(setting: Path | bool | None) -> KernelLog | None:
    if isinstance(setting, Path):
        return KmsgReader(setting)
    if not setting:
        return None
    # The device is cheap to poll and numbers its lines, but a pod must be privileged to open it.
    return KmsgReader(DEVICE) if device_opens() else SyslogReader(read_all)


def this_machine(settings: Settings) -> Machine:
    from deviceapi_server.driver.files.host import HostFiles, driver_root

    # Imported late, so that the fake server never loads nvidia-ml-py.
    from deviceapi_server.driver.nvml.driver import NvmlDriver
    from deviceapi_server.driver.smi import set_time_slice

    return Machine(
        driver=NvmlDriver(lambda: driver_root(settings), Kernel()),
        files_for=HostFiles,
        boot_id=kernel_boot_id(),
        kubelet=Kubelet(settings.holders_socket, settings.plugins_folder),
        plugins_folder=settings.plugins_folder,
        registry=settings.registry_folder,
        disk=database(settings),
        kernel_log=kernel_log_reader(settings.kernel_log),
        host_labels=functools.partial(read_host, MACHINE_TYPE_FILE, Kernel()),
        network=host_network(settings.host_root),
        set_time_slice=lambda uuid, interval: set_time_slice(driver_root(settings).mounted_at, uuid, interval),
    )
