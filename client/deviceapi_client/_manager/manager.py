"""Runs an agent's reconcilers and timers, with all that they need."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from deviceapi.conditions import find_condition
from deviceapi.errors import ApiError, Invalid
from deviceapi.internal.codec.names import check_qualified_name
from deviceapi.internal.runtime.addresses import host_and_port
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi.internal.runtime.text import printable
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi.v1alpha1 import Condition
from deviceapi_client._clientset import Clientset
from deviceapi_client._controllers.controller import GRACE_SECONDS, Controller, Result
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._factory import InformerFactory
from deviceapi_client._manager.reconcilers import Reconciler, in_seconds, owners_among, requeue_after
from deviceapi_client._manager.reusable import ReusableClientset, ReusableInformers
from deviceapi_client._manager.timers import OnceSynced, timer
from deviceapi_client.predicates import Predicate

if TYPE_CHECKING:
    from deviceapi_client._manager.probes import ManagerProbes

log = logging.getLogger("deviceapi_client")

T = TypeVar("T", bound=Object)
Tick = TypeVar("Tick", bound=Callable[[], Awaitable[None]])
Lifespan = TypeVar("Lifespan", bound=Callable[[], AsyncIterator[None]])
Reconcile = Callable[[T], Awaitable[Result | None]]


class Manager:
    """Runs an agent: a clientset, informers, and the reconcilers and timers that work on them.

    Build it at import, and start it with `run()` or `async with`, as often as you like. While a `FakeServer` is open
    in this process, a manager with no `target` runs on that server and its clock.

    Args:
        name: Names the agent in its log, and as the writer of its conditions and events.
        target: As for `Clientset`.
        cluster: Works on every node's objects, as `Clientset.for_cluster()` does, or on an open `FakeCluster`.
        metrics_bind_address: `HOST:PORT` or `:PORT`, for /metrics, /healthz and /readyz.
        grace: Seconds that running reconciles get to end when it stops, before they are cancelled.
    """

    def __init__(
        self,
        name: str,
        *,
        target: str | os.PathLike[str] | None = None,
        cluster: bool = False,
        metrics_bind_address: str = "",
        grace: float = GRACE_SECONDS,
    ) -> None:
        self.name = name
        self._grace = grace
        self._address = host_and_port(metrics_bind_address)
        if cluster and target:
            raise ValueError("give a target or cluster=True, not both")
        self._uses_cluster = cluster
        self._clientset = ReusableClientset(target, name, cluster=cluster)
        self.clientset: Clientset = self._clientset
        self.informers: InformerFactory = ReusableInformers(self.clientset)
        """An informer that is requested before the manager starts has synced before any reconciler or timer runs."""
        self._controllers: list[Controller] = []
        self._lifespans: list[Callable[[], contextlib.AbstractAsyncContextManager[None]]] = []
        self._finalizers: set[tuple[type, str]] = set()
        self._probes: ManagerProbes | None = None
        self._run: contextlib.AsyncExitStack | None = None
        self._tasks: TaskScope | None = None
        self._controller_tasks: list[asyncio.Task[None]] = []
        self._stopping = asyncio.Event()

    def reconciler(
        self,
        kind: type[T],
        *,
        namespace: str = "",
        label_selector: str = "",
        field_selector: str = "",
        owns: type[Object] | Sequence[type[Object]] = (),
        finalizer: str = "",
        workers: int = 1,
        timeout: float | None = None,
        predicates: Sequence[Predicate[T]] = (),
        rate_limiter: RateLimiter | None = None,
        name: str = "",
    ) -> Callable[[Reconcile[T]], Reconcile[T]]:
        """Decorates a function that gets each selected object at the start, and whenever it changes.

        Args:
            owns: A change of an object of these kinds also reconciles its owners.
            finalizer: Is added to each object before the function first gets it. Once the object is deleted, the
                function gets it with a `deletion_timestamp`, and the finalizer is removed when that call returns None.
            workers, timeout, predicates, rate_limiter, name: As for `Controller`.
        """
        # With a finalizer it watches every object, since one that has left the selection must still be cleaned up.
        labels = "" if finalizer else label_selector
        fields = "" if finalizer else field_selector
        informer = self.informers.informer_for(kind, namespace=namespace, label_selector=labels, field_selector=fields)
        selector = Selector(kind._kind, label_selector, field_selector)
        client = self.clientset.resource(kind)
        if finalizer:
            self._register_finalizer(kind, finalizer)

        def decorate(function: Reconcile[T]) -> Reconcile[T]:
            reconciler = Reconciler(function, client, informer.lister, selector.matches, finalizer)
            controller = Controller(
                reconciler,
                informer,
                workers=workers,
                timeout=timeout,
                predicates=[reconciler.with_finalizer_events(predicate) for predicate in predicates],
                rate_limiter=rate_limiter,
                name=name or _name_of(function),
            )
            for owned in [owns] if isinstance(owns, type) else owns:
                controller.watch(self.informers.informer_for(owned, namespace=namespace), owners_among(kind))
            controller.watch(OnceSynced(self.informers), lambda _: ())  # This makes it wait for every informer.
            self.add(controller)
            return function

        return decorate

    def _register_finalizer(self, kind: type[Object], finalizer: str) -> None:
        check_qualified_name(finalizer, "the finalizer")
        if self._uses_cluster:
            raise ValueError("finalizer= needs the node's own socket, and cannot go with cluster=True")
        if not kind._kind.rpcs.keys() & {"update", "patch"}:
            raise ValueError(f"a {kind._kind.name} cannot be written, and so can have no finalizer")
        if (kind, finalizer) in self._finalizers:
            raise ValueError(f"another reconciler has the finalizer {finalizer}, and would remove it; choose another")
        if not self._run:  # A lifespan adds its own again in each run.
            self._finalizers.add((kind, finalizer))

    def every(
        self, seconds: float | timedelta, *, timeout: float | None = None, name: str = ""
    ) -> Callable[[Tick], Tick]:
        """Decorates a function that runs at the start, and then at this rate on the clientset's clock.

        A run that is still going skips the ticks that fall due. An error is logged, and the next tick comes as usual.
        """
        period = in_seconds(seconds)
        if not isinstance(period, int | float) or not 0 < period < math.inf:
            raise ValueError("every takes a number of seconds above 0, as in @manager.every(15)")

        def decorate(function: Tick) -> Tick:
            self.add(timer(function, period, timeout, name or _name_of(function), self.clientset, self.informers))
            return function

        return decorate

    def lifespan(self, function: Lifespan) -> Lifespan:
        """Decorates an async generator that yields once. It is entered before the work starts, and left after it ends.

        What it adds to the manager lasts for that run. An error in it, or in a task of its own, ends the manager.
        """
        if self._run:
            raise RuntimeError("add a lifespan before the manager starts")
        self._lifespans.append(contextlib.asynccontextmanager(function))
        return function

    def add(self, controller: Controller) -> None:
        """Runs a controller of your own making, whose informers are the manager's or run in a `lifespan`."""
        self._controllers.append(controller)
        if self._tasks:
            self._controller_tasks.append(self._tasks.spawn(controller.run(), controller.name))

    async def has_lasted(self, obj: Object, type: str, state: bool | None, seconds: float | timedelta) -> bool:
        """Returns whether `state` has kept its value for that long. A state of None, for "cannot tell", gives False.

        The state is kept on the object as the condition `type`, so the wait outlasts a restart of the agent. If the
        time is not up yet, the calling reconciler is requeued for when it will be.
        """
        if type.endswith("Ready") or "set_condition" not in obj._kind.rpcs:
            raise ValueError("has_lasted needs a kind that has set_condition, and a type that does not end in Ready")
        status = "Unknown" if state is None else str(bool(state))
        stored: Any = obj
        condition = find_condition(stored, type)
        if condition is None or condition.status != status:
            client = self.clientset.resource(obj.__class__)
            stored = await client.set_condition(obj.key, Condition(type=type, status=status))
            condition = find_condition(stored, type)
        if state is None or condition is None or condition.last_transition_time is None:
            return False
        left = in_seconds(seconds) - (self.clientset.clock.now() - condition.last_transition_time).total_seconds()
        if left > 0:
            requeue_after(left)
        return left <= 0

    def run(self) -> None:
        """Runs as the whole program, with a log on standard error, until SIGTERM, SIGINT or `stop`.

        A second signal cuts the grace short. If a part dies, so does the process, with that error.
        """
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        try:
            asyncio.run(self._run_until_signalled())
        except ApiError as error:
            sys.exit(f"{self.name}: {printable(str(error))}")

    def stop(self) -> None:
        """Starts no more reconciles, and makes `run` return once those that are running have ended."""
        self._stopping.set()
        if self._run:
            for controller in self._controllers:
                controller.stop(self._grace)

    async def __aenter__(self) -> Self:
        """Runs it in the background. Leaving the block stops it, at once if by an exception."""
        if self._run:
            raise RuntimeError("the manager is already running")
        async with contextlib.AsyncExitStack() as run:
            self._run = run
            self._stopping = asyncio.Event()
            run.callback(self._reset_after_run, len(self._controllers))
            await run.enter_async_context(self.clientset)
            await run.enter_async_context(self.informers)
            if self._address and not self._clientset.is_on_a_fake:
                await self._serve_probes(run, self._address)
            for lifespan in self._lifespans:
                await run.enter_async_context(lifespan())
            await run.enter_async_context(self._controllers_running())
            self._run = run.pop_all()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._run is not None
        await self._run.__aexit__(kind, error, traceback)

    @contextlib.asynccontextmanager
    async def _controllers_running(self) -> AsyncIterator[None]:
        async with TaskScope() as tasks:
            self._controller_tasks = [
                tasks.spawn(controller.run(), controller.name) for controller in self._controllers
            ]
            self._tasks = tasks
            try:
                await asyncio.sleep(0)  # This lets them start, so that a fake's `settle` knows of them.
                if self._probes:
                    self._probes.has_started = True
                yield
            finally:
                self._tasks = None
            self.stop()
            if self._controller_tasks:
                await asyncio.wait(self._controller_tasks)

    async def _serve_probes(self, run: contextlib.AsyncExitStack, address: tuple[str, int]) -> None:
        # These are imported late, so that an agent with no metrics does not load prometheus_client.
        from deviceapi.internal.runtime.probes import serving
        from deviceapi_client._manager.probes import ManagerProbes

        self._probes = self._probes or ManagerProbes(self.clientset)
        self._probes.has_started = False
        try:
            port = await run.enter_async_context(serving(self._probes, address))
        except OSError as error:
            raise Invalid(f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}") from None
        log.info("Serving metrics and probes on port %d", port)

    def _reset_after_run(self, controllers_before: int) -> None:
        self._run = None
        del self._controllers[controllers_before:]
        for controller in self._controllers:
            controller.reset()

    async def _run_until_signalled(self) -> None:
        loop = asyncio.get_running_loop()
        main = asyncio.current_task()
        assert main is not None

        def on_signal() -> None:
            if self._stopping.is_set() or not self._tasks:
                main.cancel()
            else:
                log.info("%s is stopping", self.name)
                self.stop()

        with contextlib.suppress(asyncio.CancelledError), contextlib.ExitStack() as handlers:
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, on_signal)
                # At exit Python waits for threads, and only a signal's default action can interrupt that.
                handlers.callback(loop.remove_signal_handler, number)
            async with self:
                log.info("%s has started", self.name)
                await self._stopping.wait()


def _name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
