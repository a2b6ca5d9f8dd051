import contextlib
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from deviceapi.errors import Unavailable
from deviceapi_deploy._cluster import connect, live_policy


def kubeconfig(folder, name, current=True, user=None, **cluster):
    document = {
        "current-context": name * current,
        "clusters": [{"name": name, "cluster": {"server": f"https://127.0.0.1/{name}"} | cluster}],
        "contexts": [{"name": name, "context": {"cluster": name}}],
    }
    if user:
        document["users"] = [{"name": name, "user": user}]
        document["contexts"][0]["context"]["user"] = name
    (folder / name).write_text(json.dumps(document))
    return str(folder / name)


async def test_of_several_kubeconfigs_the_first_to_name_a_context_wins_as_for_kubectl(tmp_path):
    files = [kubeconfig(tmp_path, "none", False), kubeconfig(tmp_path, "staging"), kubeconfig(tmp_path, "production")]
    (tmp_path / "empty").touch()
    (tmp_path / "comments").write_text("# Nothing yet.\n")
    paths = ":".join([*(f"{tmp_path}/{name}" for name in ("absent", "empty", "comments")), *files])
    async with connect(paths) as cluster:
        assert cluster.host == "https://127.0.0.1/staging"
    async with connect(paths, "production") as cluster:
        assert cluster.host == "https://127.0.0.1/production"


async def test_a_credential_plugin_runs_as_for_kubectl_and_again_when_its_token_is_refused(tmp_path):
    plugin = tmp_path / "plugin"
    credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "%s"}}
    plugin.write_text(
        f"#!/bin/sh\necho \"$KUBERNETES_EXEC_INFO\" >>runs\nprintf '{json.dumps(credential)}' token-$(wc -l <runs)\n"
    )
    plugin.chmod(0o700)
    tokens = []

    async def accept_the_second_token(request):
        tokens.append(request.headers["Authorization"])
        return web.json_response({"items": [{"spec": {}}]}, status=200 if len(tokens) == 2 else 401)

    async with RawTestServer(accept_the_second_token) as server:
        url = f"http://127.0.0.1:{server.port}"
        command = {"apiVersion": credential["apiVersion"], "command": "./plugin", "provideClusterInfo": True}
        async with connect(kubeconfig(tmp_path, "cluster", user={"exec": command}, server=url)) as cluster:
            assert await live_policy(cluster) == {"spec": {}}

    assert tokens == ["Bearer token-1", "Bearer token-2"]
    first_run = json.loads((tmp_path / "runs").read_text().splitlines()[0])
    assert first_run["spec"]["cluster"]["server"] == url


class OnePolicy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"items": [{"spec": {}}]}')


def openssl(folder, command):
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


async def test_an_older_clusters_ca_is_trusted_and_another_is_not(tmp_path):
    (tmp_path / "bare").write_text("[req]\ndistinguished_name=name\n[name]\n")
    request = (
        "req -x509 -config bare -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        "-addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none"
    )
    for name in ("ca", "other"):
        openssl(tmp_path, f"{request} -subj /CN=ca -addext basicConstraints=CA:true -keyout {name}.key -out {name}")
    signed = "-CA ca -CAkey ca.key -keyout key -out crt"
    openssl(tmp_path, f"{request} -subj /CN=api -addext subjectAltName=IP:127.0.0.1 {signed}")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "crt", tmp_path / "key")

    with HTTPServer(("127.0.0.1", 0), OnePolicy) as server, contextlib.ExitStack() as stack:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)

        async def policy_trusting(ca):
            cluster = {"server": f"https://127.0.0.1:{server.server_port}", "certificate-authority": ca}
            async with connect(kubeconfig(tmp_path, "cluster", **cluster)) as connection:
                return await live_policy(connection)

        assert await policy_trusting("ca") == {"spec": {}}
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await policy_trusting("other")
