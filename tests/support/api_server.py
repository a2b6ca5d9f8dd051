"""A real kube-apiserver and etcd on loopback, with RBAC and admission policies but no controllers."""

import contextlib
import json
import os
import secrets
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path


@dataclass
class ApiServer:
    folder: Path
    url: str
    admin_token: str
    pids: list[int]
    """etcd's, and its own."""

    @property
    def certificate(self):
        return self.folder / "crt"

    def kubeconfig(self, name, token):
        """Writes one, and returns its path."""
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        parts = {"clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": {"token": token}}]}
        context = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}]}
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps({"apiVersion": "v1", **parts, **context}))
        return str(path)

    def get(self, path):
        request = urllib.request.Request(self.url + path, headers={"Authorization": f"Bearer {self.admin_token}"})
        with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=self.certificate)) as answer:
            return answer.read().decode()


@contextlib.contextmanager
def api_server():
    etcd, peers = (f"http://127.0.0.1:{_free_port()}" for _ in range(2))
    port, token, pids = _free_port(), secrets.token_hex(), []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            ["openssl", *certificate.split(), "-keyout", "key", "-out", "crt"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        for command in (
            f"etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peers}",
            f"kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
            f"--secure-port {port} --authorization-mode RBAC --disable-admission-plugins ServiceAccount "
            "--endpoint-reconciler-type none --service-cluster-ip-range 127.0.0.0/24 --token-auth-file tokens "
            "--tls-cert-file crt --tls-private-key-file key --service-account-issuer tests "
            "--service-account-key-file key --service-account-signing-key-file key",
        ):
            name, *flags = command.split()
            process = stack.enter_context(
                subprocess.Popen([programs() / name, *flags], cwd=folder, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            pids.append(process.pid)
        server = ApiServer(folder, f"https://127.0.0.1:{port}", token, pids)
        once_it_works(lambda: server.get("/readyz") and server.get("/api/v1/namespaces/default"))
        yield server


def programs():
    the_labs = Path(os.environ.get("NODE_LAB_CACHE") or Path(tempfile.gettempdir(), "node-lab-cache"), "k8s/bin")
    usual = the_labs if (the_labs / "kube-apiserver").exists() else Path(sys.prefix, "kubernetes/bin")
    folder = Path(os.environ.get("KUBERNETES_PROGRAMS") or usual)
    if not (folder / "kubectl").exists():
        packages = ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"]
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder.parent, "-c", "conda-forge", *packages],
            check=True,
            stdout=sys.stderr,
        )
    return folder


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def once_it_works(call):
    deadline = time.monotonic() + 120
    while True:
        try:
            return call()
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
