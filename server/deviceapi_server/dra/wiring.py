"""What the DRA driver needs of the rest of the server."""

from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi_server.driver.interface import SetTimeSlice
from deviceapi_server.node.holders.tracker import HolderTracker
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.node.provisioning.competing_plugins import CompetingPlugins
from deviceapi_server.system.parts import Recorder


class Wiring(NamedTuple):
    """The parts of the server that the DRA driver uses. It can be imported without the `kubernetes` extra."""

    inventory: Inventory
    holders: HolderTracker
    competing_plugins: CompetingPlugins
    recorder: Recorder
    clock: Clock
    boot_id: str
    save_gpu_node: Callable[[], Awaitable[None]]
    """Writes the GpuNode, which holds the prepared claims, and returns once it is on disk."""
    open_sockets: Callable[[], Awaitable[None]]
    """Returns once each prepared claim has its socket, if pods get any."""
    stop_burn_ins: Callable[[Collection[str], str], Coroutine[None, None, None]]
    """Takes GPUs' UUIDs and a reason, and returns once each is free of tests or withheld."""
    pause_driver: Callable[[str], None]
    """Keeps NVIDIA's driver closed for the reason given, until it is called with an empty string."""
    rediscover: Callable[[], Awaitable[None]]
    """Returns once the view has the GPUs that the driver lists now. Raises Unavailable if it does not answer."""
    set_time_slice: SetTimeSlice
