"""A simulated machine: its GPUs, their faults and its device nodes. It outlives the servers that run on it."""

import queue
import threading
import uuid
from collections.abc import Mapping, Sequence

from deviceapi.internal.runtime.arguments import check_type
from deviceapi.internal.runtime.text import quote
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_fake._hardware import set_mig_devices
from deviceapi_fake._kernel_log import SimulatedLog
from deviceapi_fake._network import SimulatedNetwork
from deviceapi_fake._profiles import LoadedProfile
from deviceapi_fake._vitals import cured_by_a_reset, healthy_vitals, idle_readings, with_values
from deviceapi_server.driver.files.interface import CONTROL_NODES
from deviceapi_server.driver.interface import DriverError, Xid

_AUXILIARY_NODES = (
    "/dev/gdrdrv",
    "/dev/nvidia-fs0",
    "/dev/nvidia-fs1",
    "/dev/infiniband/uverbs0",
    "/dev/infiniband/rdma_cm",
)
_RESET_ACTIONS = (1, 4)


class SimulatedNode:
    """The state of the simulated hardware, with the controls that change it.

    Driver threads read it while the event loop changes it, so its collections are replaced, never modified in place.
    """

    def __init__(self, profile: LoadedProfile, boot_id: str = "") -> None:
        gpus = profile.gpus
        self.gpus = gpus
        self.boot_id = boot_id or str(uuid.uuid4())
        self.lost: frozenset[str] = frozenset()
        self.unplugged: frozenset[str] = frozenset()
        self.failing: frozenset[str] = frozenset()
        """The GPUs whose queries fail with an error that names no cause."""
        self.recovery_actions: dict[str, int] = {}
        self.processes: dict[str, list[int]] = {}
        self.time_slices: dict[str, str] = {}
        """The interval of each GPU that has had one set since the boot."""
        self.vitals = {name: healthy_vitals(hardware) for name, hardware in gpus.items()}
        self.readings = {name: idle_readings(hardware) for name, hardware in gpus.items()}
        self.kernel_log = SimulatedLog()
        self.network = SimulatedNetwork(profile.ports)
        self.driver_loads = 1
        self.device_nodes = frozenset((*CONTROL_NODES, *_AUXILIARY_NODES, "/dev/nvidia-caps-imex-channels/channel0"))
        self.listeners: frozenset[queue.Queue[Xid | None]] = frozenset()
        """The Xid queue of each open driver."""
        self._responsive = threading.Event()
        self._responsive.set()
        self._has_blocked_a_call = False
        for hardware in gpus.values():
            self._add_nodes_of(hardware)
        for name, values in profile.vitals.items():
            self.set_vitals(name, values)

    def find(self, gpu: str | int) -> str:
        """Returns the UUID of a GPU that is named by UUID or by index."""
        check_type("gpu", gpu, (str, int, ObjectKey), "a GPU's UUID, key or index")
        for name, hardware in self.gpus.items():
            if str(gpu) in (name, str(hardware.index)):
                return name
        raise ValueError(f"there is no GPU {quote(str(gpu))}; give a UUID, or an index below {len(self.gpus)}")

    def raise_xid(self, gpu: str | int, code: int, mig: int | None = None, message: str = "") -> None:
        """Writes an Xid to the kernel log, and delivers it to every driver that is open now."""
        name = self.find(gpu)
        if not 0 <= code < 2**63:
            raise ValueError(f"{code} is not an Xid")
        xid = Xid(name, code)
        migs = self.gpus[name].mig_devices
        if mig is not None:
            if not 0 <= mig < len(migs):
                raise ValueError(f"{name} has {len(migs)} MIG devices, so there is no number {mig}")
            xid = Xid(name, code, migs[mig].gpu_instance_id, migs[mig].compute_instance_id)
        self.kernel_log.write_xid(self.gpus[name].pci_address, code, message)
        for listener in self.listeners:
            listener.put(xid)

    def set_vitals(self, gpu: str | int, values: Mapping[str, object]) -> None:
        name = self.find(gpu)
        vitals, readings = with_values(self.vitals[name], self.readings[name], values)
        self.vitals = self.vitals | {name: vitals}
        self.readings = self.readings | {name: readings}

    def write_kernel_log(self, line: str) -> None:
        self.kernel_log.write(line)

    def lose(self, gpu: str | int) -> None:
        self.lost |= {self.find(gpu)}

    def fail_queries(self, gpu: str | int) -> None:
        self.failing |= {self.find(gpu)}

    def require_recovery(self, gpu: str | int, action: int = 1) -> None:
        self.recovery_actions = self.recovery_actions | {self.find(gpu): action}

    def reset(self, gpu: str | int) -> None:
        self.lost -= {self.find(gpu)}
        self.failing -= {self.find(gpu)}
        self.require_recovery(gpu, 0)
        self.set_vitals(gpu, cured_by_a_reset(self.vitals[self.find(gpu)]))

    def set_time_slice(self, uuid: str, interval: str) -> None:
        if uuid in self.lost | self.unplugged | self.failing:
            raise DriverError(f"nvidia-smi cannot reach {uuid}")
        self.time_slices = self.time_slices | {uuid: interval}

    def unplug(self, gpu: str | int) -> None:
        self.unplugged |= {self.find(gpu)}

    def plug(self, gpu: str | int) -> None:
        self.unplugged -= {self.find(gpu)}

    def split(self, gpu: str | int, profiles: Sequence[str]) -> None:
        name = self.find(gpu)
        hardware = Hardware.FromString(self.gpus[name].SerializeToString())
        set_mig_devices(hardware, name, list(profiles))
        self._add_nodes_of(hardware)
        self.gpus = self.gpus | {name: hardware}

    def set_processes(self, gpu: str | int, pids: Sequence[int]) -> None:
        self.processes = self.processes | {self.find(gpu): list(pids)}

    def reload_driver(self, version: str) -> None:
        if self.listeners or any(self.processes.values()):
            raise ValueError("the module is in use; stop the server or release a GPU, and end the GPUs' processes")
        self.driver_loads += 1
        self.kernel_log.write(f"NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  {version}".rstrip())
        # A GPU's need for a reset survives the reload. Other recovery actions were the module's state, and are cleared.
        self.recovery_actions = {
            gpu: action for gpu, action in self.recovery_actions.items() if action in _RESET_ACTIONS
        }
        gpus = {name: Hardware.FromString(hardware.SerializeToString()) for name, hardware in self.gpus.items()}
        for hardware in gpus.values():
            hardware.driver_version = version or hardware.driver_version
        self.gpus = gpus

    def hang(self) -> None:
        self._responsive.clear()

    def resume(self) -> None:
        self._responsive.set()
        self._has_blocked_a_call = False

    def wait_until_responsive(self) -> None:
        """Blocks the calling driver thread between `hang` and `resume`."""
        if not self._responsive.is_set():
            self._has_blocked_a_call = True
            self._responsive.wait()

    @property
    def is_stuck(self) -> bool:
        """Whether a call of the driver is waiting for `resume`."""
        return self._has_blocked_a_call and not self._responsive.is_set()

    def reboot(self) -> None:
        self.boot_id = str(uuid.uuid4())
        self.lost = frozenset()
        self.failing = frozenset()
        self.recovery_actions = {}
        self.processes = {}
        self.time_slices = {}
        self.kernel_log = SimulatedLog()
        self.network.reboot()
        for name, vitals in self.vitals.items():
            self.set_vitals(name, cured_by_a_reset(vitals))
        self.resume()

    def _add_nodes_of(self, hardware: Hardware) -> None:
        capabilities = (node for mig in hardware.mig_devices for node in mig.capability_nodes)
        self.device_nodes |= {f"/dev/nvidia{hardware.minor_number}", *capabilities}
