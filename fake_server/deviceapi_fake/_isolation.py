"""While any fake is open, every way to a cluster leads to a fake one, or is refused.

Clients in this process are checked at each request. Child processes, and loaders that are given no file, follow
$KUBECONFIG. A `Clientset` that is given no target is likewise led to the fake node.
"""

import contextlib
import importlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

from deviceapi.internal.cluster import sandbox
from deviceapi.internal.cluster.kubeconfig import find_login
from deviceapi.internal.runtime.addresses import TARGET_VARIABLE
from deviceapi_client import _clientset
from deviceapi_client._manager.reusable import stand_ins
from deviceapi_fake._environment import using_variables

T = TypeVar("T")

# kubectl and other clients fail on a context that does not exist, and print its name. Given an empty kubeconfig, they
# would try localhost:8080 instead.
_NO_CLUSTER = "a-fake-is-open-so-real-clusters-are-refused"
_SEVERAL_CLUSTERS = "several-test-clusters-are-open-so-choose-one-with-as_default()"


class _TestCluster(NamedTuple):
    kubeconfig: str
    server: str


class _Isolation:
    """The process's one record of what is open. Fakes may close in any order."""

    def __init__(self) -> None:
        self.open_fakes: list[object] = []
        self.fake_clusters: list[_TestCluster] = []
        self.allowed_clusters: list[_TestCluster] = []
        self.chosen_clusters: list[_TestCluster] = []
        self._undo = contextlib.ExitStack()
        self._folder = Path()
        self._kubeconfig = ""

    @contextlib.contextmanager
    def adding(self, items: list[T], item: T) -> Iterator[None]:
        items.append(item)
        try:
            self._update()
            yield
        finally:
            items.remove(item)
            self._update()

    def _update(self) -> None:
        if not self.open_fakes:
            self._undo.close()
            self._kubeconfig = ""
            sandbox.allowed_servers = None
            return
        if sandbox.allowed_servers is None:
            self._folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="no-cluster-")))
            self._undo.enter_context(_guarding_the_kubernetes_package())
            self._undo.enter_context(_leading_clientsets_to_the_fake())
            hidden = ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", sandbox.SERVERS_VARIABLE)
            self._undo.enter_context(using_variables(dict.fromkeys(hidden)))
        sandbox.allowed_servers = frozenset(each.server for each in (*self.fake_clusters, *self.allowed_clusters))
        os.environ[sandbox.SERVERS_VARIABLE] = " ".join(sorted(sandbox.allowed_servers))
        kubeconfig = self._default_kubeconfig()
        if kubeconfig != self._kubeconfig:  # Otherwise a value that the test has set stays.
            self._kubeconfig = kubeconfig
            os.environ["KUBECONFIG"] = kubeconfig
            for loader in _kubernetes_modules("config.kube_config"):  # These read the variable only at import.
                loader.KUBE_CONFIG_DEFAULT_LOCATION = kubeconfig

    def _default_kubeconfig(self) -> str:
        candidates = set(self.chosen_clusters[-1:] or self.fake_clusters or self.allowed_clusters)
        if len(candidates) == 1:
            return candidates.pop().kubeconfig
        path = self._folder / ("several" if candidates else "none")
        context = _SEVERAL_CLUSTERS if candidates else _NO_CLUSTER
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": context}))
        return str(path)


_isolation = _Isolation()


def isolated() -> contextlib.AbstractContextManager[None]:
    """Refuses real clusters until every such block has ended."""
    return _isolation.adding(_isolation.open_fakes, object())


@contextlib.contextmanager
def serving_cluster(kubeconfig: str) -> Iterator[None]:
    """Lets clients reach a fake API server, and refuses real ones."""
    with _isolation.adding(_isolation.fake_clusters, _cluster_of(kubeconfig)), isolated():
        yield


def choosing_cluster(kubeconfig: str) -> contextlib.AbstractContextManager[None]:
    """Makes one of several fake clusters the one that $KUBECONFIG names."""
    return _isolation.adding(_isolation.chosen_clusters, _cluster_of(kubeconfig))


def allow_cluster(kubeconfig: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
    """Inside `with`, lets a test reach the cluster of that file's current context although a fake is open.

    It is for a throw-away cluster, such as kind's. Unless a `FakeCluster` is open, $KUBECONFIG then names that file.
    """
    return _isolation.adding(_isolation.allowed_clusters, _cluster_of(kubeconfig))


def _cluster_of(kubeconfig: str | os.PathLike[str]) -> _TestCluster:
    if not kubeconfig:  # An empty path would mean the developer's own kubeconfig.
        raise ValueError("kubeconfig is empty; give the path of the test cluster's")
    login = find_login(os.fspath(kubeconfig), None)
    return _TestCluster(str(login.kubeconfig), login.cluster.server)


def _leading_clientsets_to_the_fake() -> contextlib.AbstractContextManager[object]:
    inherited = os.environ.get(TARGET_VARIABLE)

    def default_target() -> str:
        target = os.environ.get(TARGET_VARIABLE)
        if target and target != inherited:  # The test has set it. An inherited one may be a real node's.
            return target
        try:
            found = stand_ins.find(None)
        except RuntimeError as error:
            raise RuntimeError("give the Clientset a target, or choose an open fake with as_default()") from error
        if not (found and found.target):
            raise RuntimeError("a fake is open, so the real node is refused; open a FakeServer, or give a target")
        return found.target

    return mock.patch.object(_clientset, "default_target", default_target)


@contextlib.contextmanager
def _guarding_the_kubernetes_package() -> Iterator[None]:
    """Checks each call of the package's own clients, however they were set up."""
    with contextlib.ExitStack() as patches:
        for rest in _kubernetes_modules("client.rest"):
            patches.enter_context(_checking(rest.RESTClientObject, "request", lambda _, method, url, *a, **k: url))
        # Websockets, such as that of a pod's exec, bypass the REST client.
        for module in _kubernetes_modules("client.configuration"):
            patches.enter_context(_checking(module.Configuration, "auth_settings", lambda settings: settings.host))
        for loader in _kubernetes_modules("config.kube_config"):
            # Loading a kubeconfig runs its credential plugin.
            patches.enter_context(_checking(loader.KubeConfigLoader, "load_and_set", _server_of_loader))
            patches.callback(setattr, loader, "KUBE_CONFIG_DEFAULT_LOCATION", loader.KUBE_CONFIG_DEFAULT_LOCATION)
        yield


def _checking(cls: type, name: str, url_of: Callable[..., str]) -> contextlib.AbstractContextManager[object]:
    """Makes a method first check the URL that `url_of` finds in its arguments."""
    method = getattr(cls, name)

    def check_first(*arguments: Any, **options: Any) -> Any:
        sandbox.check(url_of(*arguments, **options))
        return method(*arguments, **options)

    return mock.patch.object(cls, name, check_first)


def _server_of_loader(loader: Any, *_: object, **__: object) -> str:
    return str(loader._cluster["server"])  # noqa: SLF001


def _kubernetes_modules(name: str) -> Iterator[Any]:
    """Yields the module's blocking and asyncio forms, if the `kubernetes` extra is installed."""
    with contextlib.suppress(ImportError):
        for package in ("kubernetes", "kubernetes.aio"):
            yield importlib.import_module(f"{package}.{name}")
