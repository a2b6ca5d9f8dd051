"""Opens what a server needs, such as its sockets and its store, and runs it."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable

from deviceapi.clock import Clock
from deviceapi_server.api.service import BeforeCall
from deviceapi_server.app.api_socket import ApiSocket
from deviceapi_server.app.configuration import ConfigKeeper
from deviceapi_server.app.kinds import load_bindings
from deviceapi_server.app.machine import Machine
from deviceapi_server.app.server import Server
from deviceapi_server.config.settings import Settings
from deviceapi_server.generated.device_v1alpha1 import BINDINGS
from deviceapi_server.node.model.lost_state import hold_rows
from deviceapi_server.node.model.migrations import migrate
from deviceapi_server.store.loading import Upkeep
from deviceapi_server.store.store import open_store
from deviceapi_server.system.parts import Recorder
from deviceapi_server.system.worker import Worker

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def running_server(
    config: ConfigKeeper,
    machine: Machine,
    *,
    clock: Clock | None = None,
    before_call: BeforeCall | None = None,
    listen: bool = True,
) -> AsyncIterator[Server]:
    """Runs a server inside `async with`.

    Without `listen` the Device API has no socket, and is reached through `Server.service` alone.
    """
    settings = config.settings
    clock = clock or Clock()
    async with contextlib.AsyncExitStack() as stack:
        # Whatever the operator can get wrong is tried first, before the kubelet hears of us.
        main = read_only = None
        if listen:
            main = stack.enter_context(ApiSocket(settings.bind_address, "--bind-address", 0o660, settings.socket_group))
        if settings.read_only_bind_address:
            read_only = stack.enter_context(
                ApiSocket(settings.read_only_bind_address, "--read-only-bind-address", 0o666)
            )
        more_bindings = load_bindings(settings.kinds)
        recorder, show = await _open_metrics(stack, settings)
        kinds = [binding.kind for binding in (*BINDINGS, *more_bindings)]
        upkeep = Upkeep(
            migrate=functools.partial(migrate, clock=clock),
            hold=functools.partial(hold_rows, node_name=settings.node, clock=clock),
        )
        store = await stack.enter_async_context(open_store(kinds, machine.disk, recorder, upkeep))
        server = Server(
            config,
            machine,
            store,
            more_bindings,
            driver_thread=stack.enter_context(Worker("driver")),
            files_thread=stack.enter_context(Worker("files")),
            vitals_thread=stack.enter_context(Worker("vitals")),
            clock=clock,
            recorder=recorder,
            before_call=before_call,
        )
        show(server)
        await stack.enter_async_context(server.running())
        if main:
            await _listen(stack, server, main, read_only)
        stack.callback(server.watches.interrupt)
        yield server


async def _open_metrics(
    stack: contextlib.AsyncExitStack, settings: Settings
) -> tuple[Recorder, Callable[[Server], None]]:
    if settings.metrics_bind_address is None:
        return Recorder(), lambda _: None
    from deviceapi_server.app.http import serving_metrics

    site = await stack.enter_async_context(
        serving_metrics(settings.metrics_bind_address, names_holders=settings.metrics_holder_names)
    )
    return site.recorder, site.show


async def _listen(
    stack: contextlib.AsyncExitStack, server: Server, main: ApiSocket, read_only: ApiSocket | None
) -> None:
    # The import is deferred, so that the kubelet does not wait for the health and reflection modules.
    from deviceapi_server.api.transport import grpc_server

    server.sockets = [main, read_only] if read_only else [main]
    new_server = functools.partial(grpc_server, server.service, server.catalog, server.check_list)
    await stack.enter_async_context(main.serving(new_server))
    log.info("Serving the Device API on unix://%s", main.path)
    if read_only:
        new_server = functools.partial(grpc_server, server.read_only_service, server.catalog, server.check_list)
        await stack.enter_async_context(read_only.serving(new_server))
        log.info("Serving it read-only on unix://%s", read_only.path)
