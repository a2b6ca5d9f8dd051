"""Checks what an informer sees of the GPUs: that all are there, are in service, and report their Xids."""

import os
from collections.abc import Iterable, Iterator

from deviceapi.conditions import find_condition, is_condition_true
from deviceapi.health import Severity, findings
from deviceapi.internal.vocabulary import NVML_READY
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_check._results import Difference, Result, counted, failed, not_checked, passed
from deviceapi_check._server import ScratchServer
from deviceapi_check._smi import SmiReport

# In a container, NVIDIA's hook mounts a folder here that has only the container's own GPUs. The PCI bus shows them all.
_DRIVERS_PROC_FOLDER = "/proc/driver/nvidia"


def name_of(gpu: Gpu) -> str:
    return f"GPU {gpu.status.hardware.index}"


def described(gpus: Iterable[Gpu]) -> list[Gpu]:
    """Those that NVML could read. The server also lists the ones that only the kernel knows."""
    return [gpu for gpu in gpus if gpu.status.hardware.driver_version]


def _is_hidden(gpu: Gpu) -> bool:
    """Whether the GPU was withheld from this container or batch job, and so says nothing about the machine."""
    node = f"/dev/nvidia{gpu.status.hardware.minor_number}"
    return not described([gpu]) and bool(gpu.status.hardware.pci_address) and not os.access(node, os.R_OK | os.W_OK)


def check_discovery(server: ScratchServer, report: SmiReport | None) -> Iterator[Result]:
    gpus = described(server.gpus)
    seen = {gpu.spec.uuid for gpu in gpus}
    listed = set(report.gpus) if report else seen
    differences = [Difference(uuid, "no such GPU", "it, as in nvidia-smi") for uuid in sorted(listed - seen)]
    differences += [Difference(uuid, "it", "no such GPU, as in nvidia-smi") for uuid in sorted(seen - listed)]
    hidden = [gpu for gpu in server.gpus if _is_hidden(gpu)]
    count = server.node.status.gpu_count
    only_the_bus_has_more = count.nvml == len(gpus) < (count.pci_bus or 0)
    is_bus_uncountable = only_the_bus_has_more and os.path.ismount(_DRIVERS_PROC_FOLDER)
    problem = "" if hidden or is_bus_uncountable else server.problem("GpuCountReady")
    if differences:
        yield failed("gpus", f"an informer sees {len(seen)}, and nvidia-smi lists {len(listed)}", differences)
    elif problem:
        yield failed("gpus", problem)
    elif not gpus:
        yield failed("gpus", "the driver has no GPU that this process can read")
    else:
        products = ", ".join(dict.fromkeys(gpu.status.hardware.product_name for gpu in gpus))
        yield passed("gpus", f"an informer sees {counted(len(gpus), 'GPU')}: {products}")
    if hidden:
        addresses = ", ".join(gpu.status.hardware.pci_address for gpu in hidden)
        yield not_checked("gpus", f"this process may not open the device nodes of the GPUs at {addresses}")
    elif is_bus_uncountable:
        yield not_checked("gpus", f"the PCI bus has {count.pci_bus} GPUs, and this container was given {len(gpus)}")


def check_health(server: ScratchServer) -> Result:
    gpus = [gpu for gpu in server.gpus if not _is_hidden(gpu)]
    found = [(name_of(gpu), finding) for gpu in gpus for finding in findings(gpu)]
    faults = [Difference(name, finding.message, "no fault") for name, finding in found if finding.is_hardware_fault]
    faults += [
        Difference("the node", each.message, "no fault") for each in findings(server.node) if each.is_hardware_fault
    ]
    if faults:
        return failed("health", "the server finds these faults", faults)
    warnings = [f"; {name} has a warning: {each.message}" for name, each in found if each.severity is Severity.WARNING]
    return passed("health", "no GPU has a fault" + "".join(warnings))


def check_xids(server: ScratchServer) -> Iterator[Result]:
    """The server calls a GPU's health Unknown unless NVML has accepted a subscription to its Xids."""
    gpus = described(server.gpus)
    subscribed = [gpu for gpu in gpus if is_condition_true(gpu, NVML_READY)]
    refused = []
    for gpu in gpus:
        condition = find_condition(gpu, NVML_READY) or Condition()
        if condition.status == "False":
            yield not_checked("xids", f"{name_of(gpu)} has a fault")
        elif condition.reason == "NoMigRights":
            yield not_checked("xids", f"{name_of(gpu)} is in MIG mode, and this user may not hear its Xids")
        elif condition.status != "True":
            refused.append(Difference(name_of(gpu), condition.message, "a subscription"))
    if refused:
        yield failed("xids", "the server would not hear every GPU's Xids", refused)
    elif subscribed:
        yield passed("xids", f"the server is subscribed to the Xids of {counted(len(subscribed), 'GPU')}")
