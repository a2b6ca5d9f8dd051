"""While any fake is open, every way to a cluster leads to a fake one, or is refused.

Clients in this process are checked at each request. Child processes, and loaders that are given no file, follow
$KUBECONFIG.
"""

import contextlib
import importlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

from deviceapi.internal.cluster import sandbox
from deviceapi.internal.cluster.kubeconfig import find_login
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
            hidden = ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT")
            self._undo.enter_context(using_variables(dict.fromkeys(hidden)))
        sandbox.allowed_servers = frozenset(each.server for each in (*self.fake_clusters, *self.allowed_clusters))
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


@contextlib.contextmanager
def _guarding_the_kubernetes_package() -> Iterator[None]:
    """Checks each call of the package's own clients, however they were set up. Each first asks for `auth_settings`."""

    def checked(auth_settings: Any) -> Any:
        def check_first(configuration: Any) -> Any:
            sandbox.check(configuration.host)
            return auth_settings(configuration)

        return check_first

    with contextlib.ExitStack() as patches:
        for module in _kubernetes_modules("client.configuration"):
            guarded = checked(module.Configuration.auth_settings)
            patches.enter_context(mock.patch.object(module.Configuration, "auth_settings", guarded))
        for loader in _kubernetes_modules("config.kube_config"):
            patches.callback(setattr, loader, "KUBE_CONFIG_DEFAULT_LOCATION", loader.KUBE_CONFIG_DEFAULT_LOCATION)
        yield


def _kubernetes_modules(name: str) -> Iterator[Any]:
    """Yields the module's blocking and asyncio forms, if the `kubernetes` extra is installed."""
    with contextlib.suppress(ImportError):
        for package in ("kubernetes", "kubernetes.aio"):
            yield importlib.import_module(f"{package}.{name}")
