"""Discovers the GPUs in a child process, so that the caller never loads the driver, and can kill a hung query."""

import multiprocessing
from multiprocessing.connection import Connection
from typing import NamedTuple

from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.host import driver_root
from deviceapi_server.driver.interface import DriverError
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.driver.nvml.driver import NvmlDriver
from deviceapi_server.node.model.assignments import is_excluded
from deviceapi_server.node.model.devices import KnownGpu
from deviceapi_server.system.errors import NoDriver, SetupError
from deviceapi_server.tools.tool import Interrupt, wait_for

# With no persistence daemon, opening the driver can take minutes.
_TIMEOUT_SECONDS = 180.0


class DiscoveredGpus(NamedTuple):
    """What the child process found, with a message for each GPU that it could not read."""

    gpus: list[KnownGpu]
    """The GPUs in index order, as the server lists them."""
    cliques: set[str]
    """The NVLink fabric cliques of the GPUs that are not excluded."""
    problems: list[str]


def discover_in_subprocess(settings: Settings, interrupt: Interrupt | None = None) -> DiscoveredGpus:
    """Returns the node's GPUs. Raises NoDriver if the driver fails or hangs, or SetupError on an unsupported system."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_discover_and_send, args=(settings, sender), daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            has_answered = wait_for(receiver.poll, _TIMEOUT_SECONDS, interrupt)
            answer = (
                receiver.recv() if has_answered else NoDriver(f"the driver has not answered in {_TIMEOUT_SECONDS:g} s")
            )
        except EOFError:
            answer = NoDriver("the driver's library has crashed")
        finally:
            child.kill()
            child.join(1)
    if isinstance(answer, SetupError):
        raise answer
    found, clique_of, problems = answer
    gpus = [KnownGpu(uuid, Hardware.FromString(data), is_present) for uuid, data, is_present in found]
    cliques = {clique_of.get(gpu.uuid, "") for gpu in gpus if not is_excluded(gpu, settings)} - {""}
    return DiscoveredGpus(sorted(gpus, key=lambda gpu: (gpu.hardware.index, gpu.uuid)), cliques, problems)


def _discover_and_send(settings: Settings, parent: Connection) -> None:
    driver = NvmlDriver(driver_root(settings), Kernel())
    try:
        driver.open()
        discovery = driver.discover()
        clique_of = {uuid: driver.vitals(uuid, only_fast=False).fabric_clique for uuid in discovery.gpus}
        driver.close()
    except (DriverError, SetupError) as error:
        parent.send(error if isinstance(error, SetupError) else NoDriver(f"the NVIDIA driver cannot be used: {error}"))
        return
    gpus = {**discovery.unreadable, **discovery.gpus}
    found = [(uuid, hardware.SerializeToString(), uuid in discovery.gpus) for uuid, hardware in gpus.items()]
    parent.send((found, clique_of, list(discovery.problems)))
