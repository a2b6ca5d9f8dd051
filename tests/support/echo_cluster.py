"""A loopback HTTPS server that notes how each request logged in, with kubeconfigs, plugins and proxies for it."""

import asyncio
import contextlib
import json
import ssl
import subprocess
from typing import NamedTuple

import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

EXEC_VERSION = "client.authentication.k8s.io/v1"
PODS = "/api/v1/pods"


def make_certificates(folder):
    """Makes the CAs `ca` and `other-ca`, and from `ca`, `server`, `ann` and `bob`. Each has a .crt and a .key."""
    (folder / "bare").write_text("[req]\ndistinguished_name=name\n[name]\n")
    request = "openssl req -x509 -config bare -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    # An older cluster's certificates have no key identifiers.
    request += " -addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none"
    authority = "-addext basicConstraints=CA:true"
    signed = "-CA ca.crt -CAkey ca.key"
    names = "-addext subjectAltName=IP:127.0.0.1,DNS:api.test"
    options = {"ca": authority, "other-ca": authority, "server": f"{signed} {names}", "ann": signed, "bob": signed}
    for name, more in options.items():
        command = f"{request} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


class Seen(NamedTuple):
    path: str
    login: dict[str, list[str]]
    """Its headers of authorization and impersonation, and under `certificate` the name in its certificate."""
    body: bytes


class EchoCluster:
    def __init__(self, folder):
        self.folder = folder
        self.url = ""
        self.requests = []
        self.accepts = lambda login: True
        self.redirects_to = ""

    @contextlib.asynccontextmanager
    async def serving(self, *, tls=True):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.folder / "server.crt", self.folder / "server.key")
        context.load_verify_locations(self.folder / "ca.crt")
        context.verify_mode = ssl.CERT_OPTIONAL
        async with contextlib.AsyncExitStack() as stack:
            server = RawTestServer(self._handle)
            await server.start_server(ssl=context if tls else None)
            stack.push_async_callback(server.close)
            self.url = f"{server.scheme}://127.0.0.1:{server.port}"
            yield self

    async def _handle(self, request):
        headers = request.headers
        names = {name.lower() for name in headers if name.lower().startswith(("authorization", "impersonate"))}
        login = {name: headers.getall(name) for name in names}
        if certificate := request.transport.get_extra_info("peercert"):
            login["certificate"] = [certificate["subject"][0][0][1]]
        self.requests.append(Seen(request.path, login, await request.read()))
        if self.redirects_to:
            return web.Response(status=307, headers={"Location": self.redirects_to})
        if not self.accepts(login):
            return web.json_response({"kind": "Status", "code": 401, "message": "Unauthorized"}, status=401)
        pod = {"metadata": {"name": "trainer", "resourceVersion": "1"}}
        if "watch" in request.query:
            return web.Response(text=json.dumps({"type": "ADDED", "object": pod}) + "\n")
        return web.json_response({"metadata": {}, "items": [pod]})

    @property
    def tokens(self):
        return [seen.login["authorization"][0].removeprefix("Bearer ") for seen in self.requests]

    def kubeconfig(self, user=None, cluster=None, *, file="config", name="c"):
        """Writes one, and returns its path."""
        cluster = {"server": self.url, "certificate-authority": "ca.crt"} | (cluster or {})
        document = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        }
        (self.folder / file).write_text(yaml.safe_dump(document))
        return str(self.folder / file)

    def plugin(self, before="", status=None, **fields):
        """Writes a credential plugin, and returns its user. A # in its answer becomes the number of the run."""
        self.set_plugin_status(status or {"token": "token-#"})
        script = 'cd "$(dirname "$0")"\necho "$KUBERNETES_EXEC_INFO" >>runs\nsed "s/#/$(wc -l <runs)/" answer\n'
        (self.folder / "plugin").write_text(f"#!/bin/sh\n{before}\n{script}")
        (self.folder / "plugin").chmod(0o700)
        return {"exec": {"apiVersion": EXEC_VERSION, "command": "./plugin", "interactiveMode": "Never"} | fields}

    def set_plugin_status(self, status):
        answer = {"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": status}
        (self.folder / "answer").write_text(json.dumps(answer))

    @property
    def plugin_runs(self):
        runs = self.folder / "runs"
        return [json.loads(line) for line in runs.read_text().splitlines()] if runs.exists() else []


@contextlib.asynccontextmanager
async def proxy(scheme):
    """A SOCKS5 or CONNECT proxy that leads only to loopback. Gives its port, and the hosts that it was asked for."""
    hosts = []
    tasks = []

    async def socks(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\5\0")
        is_a_name = (await reader.readexactly(4))[3] == 3
        host = await reader.readexactly((await reader.readexactly(1))[0] if is_a_name else 4)
        hosts.append(host.decode() if is_a_name else ".".join(map(str, host)))
        port = int.from_bytes(await reader.readexactly(2))
        writer.write(b"\5\0\0\1" + bytes(6))
        return port

    async def tunnel(reader, writer):
        host, port = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().split(":")
        hosts.append(host)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return int(port)

    async def pump(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def serve(reader, writer):
        tasks.append(asyncio.current_task())
        port = await (socks if scheme == "socks5" else tunnel)(reader, writer)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], hosts
        await asyncio.gather(*tasks)
