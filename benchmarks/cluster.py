"""A real kube-apiserver and etcd on loopback, with a Gpu custom resource."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kubernetes import client

from benchmarks.common import WATCHERS, WRITERS

KIND = ("device.nvidia.com", "v1alpha1", "gpus")


@contextlib.contextmanager
def cluster() -> Iterator[tuple[Any, list[int]]]:
    """Gives a `CustomObjectsApi`, and the ids of the servers' processes."""
    etcd, peers = (f"http://127.0.0.1:{_free_port()}" for _ in range(2))
    port, token, pids = _free_port(), secrets.token_hex(), []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        certificate = (
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=bench -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt"
        )
        subprocess.run(["openssl", *certificate.split()], cwd=folder, check=True, capture_output=True)
        for command in (
            f"etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peers}",
            f"kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
            f"--secure-port {port} "
            "--endpoint-reconciler-type none --service-cluster-ip-range 127.0.0.0/24 --token-auth-file tokens "
            "--tls-cert-file crt --tls-private-key-file key --service-account-issuer bench "
            "--service-account-key-file key --service-account-signing-key-file key",
        ):
            name, *flags = command.split()
            process = stack.enter_context(
                subprocess.Popen([_programs() / name, *flags], cwd=folder, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            pids.append(process.pid)
        configuration = client.Configuration(host=f"https://127.0.0.1:{port}", ssl_ca_cert=str(folder / "crt"))
        configuration.connection_pool_maxsize = WATCHERS + WRITERS
        api = client.ApiClient(configuration, header_name="Authorization", header_value=f"Bearer {token}")
        yield _define_kind(api), pids


def _programs() -> Path:
    folder = Path(os.environ.get("KUBERNETES_PROGRAMS") or Path(sys.prefix, "kubernetes/bin"))
    if not (folder / "kube-apiserver").exists():
        packages = ["kubernetes-server=1.34", "etcd"]
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder.parent, "-c", "conda-forge", *packages],
            check=True,
            stdout=sys.stderr,
        )
    return folder


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _define_kind(api: Any) -> Any:
    group, version, plural = KIND
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": {"kind": "Gpu", "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    _once_it_works(lambda: client.ApiextensionsV1Api(api).create_custom_resource_definition(definition))
    custom = client.CustomObjectsApi(api)
    _once_it_works(lambda: custom.list_cluster_custom_object(*KIND))
    return custom


def _once_it_works(call: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            call()
            return
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
