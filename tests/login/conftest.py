import shutil

import pytest

from deviceapi.internal.cluster import kubeconfig
from tests.support.echo_cluster import EchoCluster, make_certificates


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    make_certificates(folder)
    return folder


@pytest.fixture
async def echo(certificates, folder, monkeypatch, loop_errors):
    """An `EchoCluster`. Its folder is also the home and the service account's, so no real login can be found."""
    shutil.copytree(certificates, folder, dirs_exist_ok=True)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", folder)
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    async with EchoCluster(folder).serving() as cluster:
        yield cluster


@pytest.fixture
def in_a_pod(echo, monkeypatch):
    (echo.folder / "token").write_text("of-the-pod")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", echo.url.rpartition(":")[2])
