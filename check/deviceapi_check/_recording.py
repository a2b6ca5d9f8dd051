"""Writes the node as a profile for the fake server, with nothing that identifies the machine."""

from collections.abc import Mapping

import yaml
from betterproto2.casing import camel_case

from deviceapi.v1alpha1 import Gpu, Readings
from deviceapi_check._gpus import described
from deviceapi_check._server import ScratchServer
from deviceapi_fake._hardware import GPU_FACTS, MIG_FACTS
from deviceapi_fake._vitals import SETTABLE

_HEADER = "# Recorded by device-check, for: device-fake-server --profile FILE\n"
_MADE_UP_CLUSTER = "00000000-0000-0000-0000-000000000001"


async def record_profile(server: ScratchServer) -> str:
    """Returns the profile's YAML. A GPU that NVML cannot read is left out."""
    gpus = described(server.gpus)
    indexes = {gpu.spec.uuid: index for index, gpu in enumerate(gpus)}
    client = server.clientset.device_v1alpha1.gpus
    profile = {
        "driverVersion": gpus[0].status.hardware.driver_version,
        "cudaVersion": gpus[0].status.hardware.cuda_version,
        "gpus": [_gpu_profile(gpu, await client.readings(gpu.key), indexes) for gpu in gpus],
    }
    return _HEADER + yaml.safe_dump(profile, sort_keys=False, default_flow_style=None, width=120)


def _gpu_profile(gpu: Gpu, readings: Readings, indexes: Mapping[str, int]) -> dict[str, object]:
    hardware = gpu.status.hardware
    links = {indexes[link.peer_uuid]: link for link in hardware.links if link.peer_uuid in indexes}
    profile: dict[str, object] = {"product": hardware.product_name, **_memory(hardware.memory_bytes)}
    profile |= _facts(hardware, GPU_FACTS)
    profile["pcie"] = [links[index].pcie if index in links else "" for index in indexes.values()]
    profile["nvlinks"] = [index for index, link in links.items() for _ in range(link.nvlinks)]
    profile["mig"] = [_facts(mig, MIG_FACTS) | _memory(mig.memory_bytes) for mig in hardware.mig_devices]
    profile["vitals"] = _vitals(gpu, readings)
    return profile


def _facts(message: object, names: tuple[str, ...]) -> dict[str, object]:
    return {camel_case(name): getattr(message, name) for name in names if getattr(message, name) is not None}


def _memory(size: int) -> dict[str, object]:
    return {"memoryMiB": size // 2**20} if size else {}


def _vitals(gpu: Gpu, readings: Readings) -> dict[str, object]:
    """Those that the GPU lacks are written as null, or the fake would make them up."""
    vitals = gpu.status.vitals
    values = {name: getattr(vitals if hasattr(vitals, name) else readings, name) for name in sorted(SETTABLE)}
    if vitals.fabric_clique:
        values["fabric_clique"] = f"{_MADE_UP_CLUSTER}.{vitals.fabric_clique.rpartition('.')[2]}"
    return values
