"""The `Manager`, to which an agent adds its reconcilers, timers and budgets."""

import contextlib
import inspect
import logging
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from deviceapi.conditions import find_condition
from deviceapi.health import ConditionStatus
from deviceapi.internal.codec.names import check_qualified_name
from deviceapi.internal.runtime.addresses import host_and_port
from deviceapi.internal.runtime.arguments import (
    as_iterable,
    check_async_function,
    check_seconds,
    check_text,
    check_type,
    in_seconds,
    name_of,
)
from deviceapi.internal.runtime.openable import Openable, left_open
from deviceapi.keys import DEFAULT_NAMESPACE, ObjectKey
from deviceapi.objects import Object
from deviceapi.runtime import Kind
from deviceapi.v1alpha1 import Condition, Gpu, GpuNode
from deviceapi_client._clientset import Clientset
from deviceapi_client._controllers.controller import GRACE_SECONDS, Controller, Result
from deviceapi_client._controllers.rate_limiter import RateLimiter
from deviceapi_client._controllers.source import Source
from deviceapi_client._factory import InformerFactory
from deviceapi_client._kubernetes.finalizers import KubernetesFinalizers
from deviceapi_client._kubernetes.holders import GpusOfPods
from deviceapi_client._kubernetes.kinds import KubernetesKind, KubernetesObject
from deviceapi_client._manager import lease_names
from deviceapi_client._manager.budget import Budget, ManagedBudget, Owner
from deviceapi_client._manager.budget_terms import Terms
from deviceapi_client._manager.reconcilers import FinalizerClient, Reconciler
from deviceapi_client._manager.reusable import ReusableClientset, ReusableInformers
from deviceapi_client._manager.runner import Runner, Settings
from deviceapi_client._manager.running import RunningReconcile, requeue_after
from deviceapi_client._manager.sources import Keys, as_key_function, kind_of, owners_among, selection_test
from deviceapi_client._manager.timers import OnceSynced, timer
from deviceapi_client._transport.connection import Connected
from deviceapi_client.predicates import Predicate

if TYPE_CHECKING:
    from kubernetes.aio.client import ApiClient

log = logging.getLogger("deviceapi_client")

AnyKind = type[Object] | type[KubernetesObject]
T = TypeVar("T", bound=Object | KubernetesObject)
Tick = TypeVar("Tick", bound=Callable[[], Awaitable[None]])
Lifespan = TypeVar("Lifespan", bound=Callable[[], AsyncIterator[None]])
Reconcile = Callable[[T], Awaitable[Result | None]]


class Manager(Connected, Openable):
    """Runs an agent: a clientset, informers, and the reconcilers and timers that work on them.

    Build it at import, and start it with `run()` or `async with`, as often as you like. While a `FakeServer` is open
    in this process, a manager with no `target` runs on that server and its clock.

    Args:
        name: Names the agent in its log, and as the writer of its conditions and events.
        target: As for `Clientset`.
        cluster: Works on every node's objects, as `Clientset.for_cluster()` does, or on an open `FakeCluster`.
        leader_election: A Lease, as `NAMESPACE/NAME`. Only the replica that holds it runs its lifespans, reconcilers
            and timers. One that cannot renew it ends with `Unavailable`, before another can start.
        lease_duration: Seconds for which the other replicas wait for a leader that has died.
        metrics_bind_address: `HOST:PORT` or `:PORT`, for /metrics, /healthz and /readyz.
        grace: Seconds that running reconciles get to end when it stops, before they are cancelled.
    """

    def __init__(
        self,
        name: str,
        *,
        target: str | os.PathLike[str] | None = None,
        cluster: bool = False,
        leader_election: str = "",
        lease_duration: int = 15,
        metrics_bind_address: str = "",
        grace: float = GRACE_SECONDS,
    ) -> None:
        check_text("name", name)
        check_seconds("grace", grace)
        if not isinstance(lease_duration, int) or lease_duration < 1:
            raise ValueError(f"lease_duration must be a whole number of seconds, not {lease_duration!r}")
        if cluster and target:
            raise ValueError("give a target or cluster=True, not both")
        self.name = name
        self._lease = lease_names.election_lease(leader_election) if leader_election else None
        self._uses_cluster = cluster
        clientset = ReusableClientset(target, name, cluster=cluster)
        super().__init__(clientset)
        self.clientset: Clientset = clientset
        """The manager's clientset, which is open while the manager runs."""
        self.informers: InformerFactory = ReusableInformers(clientset)
        """An informer that is requested before the manager starts has synced before any reconciler or timer runs."""
        settings = Settings(name, host_and_port(metrics_bind_address), self._lease, lease_duration, grace)
        self._runner = Runner(clientset, self.informers, settings)
        self._finalizers: set[tuple[Kind | KubernetesKind, str]] = set()

    def reconciler(
        self,
        kind: type[T],
        *,
        namespace: str = "",
        label_selector: str = "",
        field_selector: str = "",
        owns: AnyKind | Sequence[AnyKind] = (),
        watches: Mapping[Any, Keys] | None = None,
        finalizer: str = "",
        workers: int = 1,
        timeout: float | None = None,
        predicates: Sequence[Predicate[T]] = (),
        rate_limiter: RateLimiter | None = None,
        name: str = "",
    ) -> Callable[[Reconcile[T]], Reconcile[T]]:
        """Decorates a function that gets each selected object at the start, and whenever it changes.

        Args:
            kind: A generated kind, such as Gpu, or a model of `kubernetes.aio.client`, such as V1Pod.
            owns: A change of an object of these kinds also reconciles its owners.
            watches: Maps each further kind, or informer, to a function that says what to reconcile when one of its
                objects changes. The function returns keys, names or objects.
            finalizer: Is added to each object before the function first gets it. Once the object is deleted, the
                function gets it with a `deletion_timestamp`, and the finalizer is removed when that call returns None.
            workers, timeout, predicates, rate_limiter, name: As for `Controller`.
        """
        described = kind_of(kind, "kind")
        cls: Any = kind
        predicates = list(as_iterable("predicates", predicates, "functions"))
        # With a finalizer it watches every object, since one that has left the selection must still be cleaned up.
        labels, fields = ("", "") if finalizer else (label_selector, field_selector)
        informer = self.informers.informer_for(cls, namespace=namespace, label_selector=labels, field_selector=fields)
        is_selected = selection_test(described, label_selector, field_selector) if finalizer else lambda _: True
        client: FinalizerClient[T] = (
            self.clientset.resource(cls) if isinstance(described, Kind) else KubernetesFinalizers(self, kind)
        )
        sources = self._further_sources(described, namespace, owns, watches or {})
        if finalizer:
            self._register_finalizer(described, finalizer)

        def decorate(function: Reconcile[T]) -> Reconcile[T]:
            check_async_function("a reconciler", function, "obj")
            reconciler = Reconciler(function, client, informer.lister, is_selected, finalizer, self._release_budgets)
            controller = Controller(
                reconciler,
                informer,
                workers=workers,
                timeout=timeout,
                predicates=[reconciler.with_finalizer_events(predicate) for predicate in predicates],
                rate_limiter=rate_limiter,
                name=name or name_of(function),
            )
            reconciler.enqueue = controller.enqueue
            for source, keys in sources:
                controller.watch(source, keys)
            controller.watch(OnceSynced(self.informers), lambda _: ())  # This makes it wait for every informer.
            self.add(controller)
            return function

        return decorate

    def _further_sources(
        self,
        kind: Kind | KubernetesKind,
        namespace: str,
        owns: AnyKind | Sequence[AnyKind],
        watches: Mapping[Any, Keys],
    ) -> list[tuple[Source[Any], Callable[[Any], Iterable[ObjectKey]]]]:
        if not isinstance(watches, Mapping) or not all(map(callable, watches.values())):
            raise TypeError("watches must map each kind to a function, as in watches={V1Pod: manager.gpus_of}")
        sources: list[tuple[Source[Any], Callable[[Any], Iterable[ObjectKey]]]] = []
        owned: Any
        for owned in owns if isinstance(owns, Sequence) and not isinstance(owns, str) else [owns]:
            kind_of(owned, "each of owns")
            sources.append((self.informers.informer_for(owned, namespace=namespace), owners_among(kind)))
        for source, keys in watches.items():
            if not hasattr(source, "add_event_handler"):
                kind_of(source, "each key of watches")
                source = self.informers.informer_for(source)
            sources.append((source, as_key_function(keys, (kind.namespaced and namespace) or DEFAULT_NAMESPACE)))
        return sources

    def _register_finalizer(self, kind: Kind | KubernetesKind, finalizer: str) -> None:
        check_qualified_name(finalizer, "the finalizer")
        if isinstance(kind, Kind) and self._uses_cluster:
            raise ValueError(
                f"finalizer= on a {kind.name} needs the node's own socket, and cannot go with cluster=True"
            )
        if isinstance(kind, Kind) and not kind.rpcs.keys() & {"update", "patch"}:
            raise ValueError(f"a {kind.name} cannot be written, and so can have no finalizer")
        if (kind, finalizer) in self._finalizers:
            raise ValueError(f"another reconciler has the finalizer {finalizer}, and would remove it; choose another")
        if not self._runner.is_running:  # A lifespan adds its own again in each run.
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
            check_async_function("a timer", function)
            self.add(timer(function, period, timeout, name or name_of(function), self.clientset, self.informers))
            return function

        return decorate

    def lifespan(self, function: Lifespan) -> Lifespan:
        """Decorates an async generator that yields once. It is entered before the work starts, and left after it ends.

        What it adds to the manager lasts for that run. An error in it, or in a task of its own, ends the manager.
        """
        if self._runner.is_running:
            raise RuntimeError("add a lifespan before the manager starts")
        if inspect.isroutine(function) and not inspect.isasyncgenfunction(inspect.unwrap(function)):
            raise TypeError(f"a lifespan must be an 'async def' that yields once, and {name_of(function)} is not")
        self._runner.lifespans.append(contextlib.asynccontextmanager(function))
        return function

    def add(self, controller: Controller) -> None:
        """Runs a controller of your own making, whose informers are the manager's or run in a `lifespan`."""
        check_type("controller", controller, Controller, "a Controller")
        self._runner.add(controller)

    async def api_client(self) -> "ApiClient":
        """Returns the manager's one `kubernetes.aio` client, as for `CoreV1Api(...)`. It is open until the run ends."""
        return (await self._connection.cluster()).api

    @property
    def gpus_of(self) -> Callable[[KubernetesObject], list[Gpu]]:
        """A function from a Pod to the Gpus that it holds, which also serves in `watches={V1Pod: manager.gpus_of}`.

        It reads the informer of all Gpus. So name it, or watch Gpus, before the manager starts.
        """
        return GpusOfPods(self.informers.informer_for(Gpu))

    @property
    def is_leader(self) -> bool:
        """Whether this replica may act now. With no leader election, it may whenever it runs."""
        return self._runner.is_leader

    def budget(
        self,
        name: str,
        *,
        at_once: int | str | None = None,
        per_hour: int | str | None = None,
        share_of: type[Gpu] | type[GpuNode] = Gpu,
        timeout: float | timedelta = 3600,
    ) -> Budget:
        """Returns a limit on actions, which every program that names it shares, through Leases in the cluster.

        Args:
            name: `NAMESPACE/NAME`. A bare name is in the namespace of `leader_election`, or else in the pod's own.
            at_once, per_hour: A number up to 1,000, or a share of the fleet such as "5%". None is no limit.
            share_of: What the fleet is counted in.
            timeout: An action that is neither released nor asked for again for this long counts as ended.
        """
        key = lease_names.budget_key(name, self._lease)
        terms = Terms.checked(at_once, per_hour, share_of, timeout)
        owner = Owner(self._name_in_budgets, is_alone=bool(self._lease) or not self._uses_cluster)
        budget = self._runner.budgets.setdefault(key, ManagedBudget(self, key, terms, owner))
        if budget.terms != terms:
            raise ValueError(f"the budget {name} has other limits already")
        return budget

    async def _name_in_budgets(self) -> str:
        """A fleet controller's replicas share their actions, and each node's agent has its own."""
        if self._uses_cluster:
            return self.name
        (node,) = await self.clientset.device_v1alpha1.gpu_nodes.list()
        return f"{self.name}@{node.metadata.name}"

    async def _release_budgets(self, reconcile: RunningReconcile) -> None:
        for budget in list(self._runner.budgets.values()):
            await budget.release_for_gone_object(reconcile)

    async def has_lasted(self, obj: Object, type: str, state: bool | None, seconds: float | timedelta) -> bool:
        """Returns whether `state` has kept its value for that long. A state of None, for "cannot tell", gives False.

        The state is kept on the object as the condition `type`, so the wait outlasts a restart of the agent. If the
        time is not up yet, the calling reconciler is requeued for when it will be.
        """
        check_type("obj", obj, Object, "an object of a generated kind, such as a Gpu")
        if type.endswith("Ready") or "set_condition" not in obj._kind.rpcs:
            raise ValueError("has_lasted needs a kind that has set_condition, and a type that does not end in Ready")
        status: ConditionStatus = "Unknown" if state is None else "True" if state else "False"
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

    async def open(self) -> Self:
        """Starts it until `close`. It first closes any other manager of this name that `open` has started.

        A notebook's cell that is run again makes a new manager, and would leave the old code at work beside it.
        """
        for earlier in left_open():
            if isinstance(earlier, Manager) and earlier is not self and earlier.name == self.name:
                log.warning("Closing the earlier manager named %r, which open() had started", self.name)
                await earlier.close()
        return await super().open()

    def run(self) -> None:
        """Runs as the whole program, with a log on standard error, until SIGTERM, SIGINT or `stop`.

        A second signal cuts the grace short. If a part dies, so does the process, with that error.
        """
        self._runner.run_as_program()

    def stop(self) -> None:
        """Starts no more reconciles, and makes `run` return once those that are running have ended."""
        self._runner.stop()

    async def __aenter__(self) -> Self:
        """Runs it in the background. Leaving the block stops it, at once if by an exception."""
        run = self._runner.running()
        await run.__aenter__()
        self._run = run
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._run.__aexit__(kind, error, traceback)
