"""Simulated nodes with the real agent, under its real rights, on a real API server."""

import asyncio
import contextlib
import subprocess

from deviceapi import errors
from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster
from deviceapi_agent._agent import Agent
from deviceapi_client import Clientset
from deviceapi_deploy import _agent as manifests
from deviceapi_fake import FakeServer, allow_cluster
from tests.support.api_server import programs
from tests.support.helpers import until

NAMESPACE, ACCOUNT = "gpus", "node-device-api"
GPUS, GPU_NODES = (f"/apis/device.nvidia.com/v1alpha1/{plural}" for plural in ("gpus", "gpunodes"))
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"


def path_of(manifest):
    version, kind, metadata = manifest["apiVersion"], manifest["kind"].lower(), manifest["metadata"]
    scope = f"namespaces/{metadata['namespace']}/" if "namespace" in metadata else ""
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
    return f"/{'api' if version == 'v1' else 'apis'}/{version}/{scope}{plural}/{metadata['name']}"


async def works(call):
    try:
        return await call or True
    except errors.ApiError:
        return False


async def is_forbidden(call):
    try:
        await call
    except errors.Forbidden:
        return True
    return False


class RealCluster:
    """It has the part of `FakeCluster` that does not need to see inside the API server."""

    def __init__(self, server, *flags, nodes=2, gpus=2):
        self.server, self.kubeconfig = server, server.kubeconfig("admin", server.admin_token)
        self.admin = Cluster(self.kubeconfig, None, "tests", Clock())
        names = [f"node-{number}" for number in range(nodes)]
        self.nodes = {name: FakeServer(*flags, f"--node-name={name}", gpus=gpus) for name in names}
        self._agents = {}

    def clientset(self, **options):
        return Clientset.for_cluster(kubeconfig=self.kubeconfig, **options)

    async def apply(self, manifest):
        query, type = {"fieldManager": "tests", "force": "true"}, "application/apply-patch+yaml"
        return await self.admin.request("PATCH", path_of(manifest), manifest, query=query, content_type=type)

    async def install(self):
        await self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
        await self.add_account(ACCOUNT)
        for manifest in (*manifests.definitions(), *manifests.rights(ACCOUNT, NAMESPACE)):
            await self.apply(manifest)
        for path in (GPUS, GPU_NODES):
            await until(
                lambda path=path: works(
                    self.admin.get(path, {"resourceVersion": "0", "fieldSelector": "metadata.name=none"})
                ),
                timeout=300,
            )

    async def add_account(self, name):
        await self.apply(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": NAMESPACE}}
        )

    async def add_node(self, name):
        """Also gives its agent a new token, bound to it as a pod's is."""
        node = await self.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node["metadata"]["uid"]}}
        return await until(lambda: works(self.kubeconfig_of(ACCOUNT, name, **bound)))

    async def kubeconfig_of(self, account, file, **spec):
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token"
        return self.server.kubeconfig(file, (await self.admin.request("POST", path, {"spec": spec}))["status"]["token"])

    async def kubeconfig_with_role(self, role):
        """Returns the kubeconfig of a new account that has only this ClusterRole."""
        await self.add_account(role)
        await self.kubectl("delete", "clusterrolebinding", role, "--ignore-not-found")
        await self.kubectl(
            "create", "clusterrolebinding", role, f"--clusterrole={role}", f"--serviceaccount={NAMESPACE}:{role}"
        )
        return await self.kubeconfig_of(role, role)

    async def kubectl(self, *arguments):
        """Runs it as the administrator, and returns what it prints."""
        command = [programs() / "kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.server.folder}/cache"]
        done = await asyncio.to_thread(subprocess.run, [*command, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def start_agent(self, node):
        kubeconfig, must_stop = str(self.server.folder / f"{node}.kubeconfig"), asyncio.Event()

        async def run():
            async with Agent(node, NAMESPACE, target=self.nodes[node].target, kubeconfig=kubeconfig).manager:
                await must_stop.wait()

        self._agents[node] = asyncio.create_task(run()), must_stop

    async def stop_agent(self, node, *, gracefully=True):
        task, must_stop = self._agents.pop(node)
        must_stop.set() if gracefully else task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None

    async def until_all_are_alive(self):
        async def all_are():
            leases = (await self.admin.get(LEASES))["items"]
            return {each["spec"].get("holderIdentity") for each in leases} >= self._agents.keys()

        await until(all_are, timeout=120)

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(allow_cluster(self.kubeconfig))
            await stack.enter_async_context(self.admin)
            await self.install()
            for path in (GPUS, GPU_NODES, LEASES, "/api/v1/nodes", "/api/v1/namespaces/default/events"):
                await self.admin.request("DELETE", path)
            for name, server in self.nodes.items():
                await self.add_node(name)
                await stack.enter_async_context(server)
            stack.push_async_callback(self._end_agents)
            for name in self.nodes:
                await self.start_agent(name)
            await self.until_all_are_alive()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def _end_agents(self):
        for name in list(self._agents):
            await self.stop_agent(name, gracefully=False)
