import contextlib
import json

import pytest

from deviceapi_fake import FakeClock, FakeCluster
from tests.support.commands import call_ctl

HOUR = 3600


class Fleet:
    def __init__(self, cluster):
        self.cluster = cluster
        self.kubelets, self.gpus = {}, {}

    async def pass_hours(self, hours):
        await self.cluster.settle()  # A timer that is set after the jump would not be due.
        self.cluster.clock.advance(hours * HOUR)
        await self.cluster.settle()

    async def fault(self, hours, node="node-0", index=0, xid=48):
        server = self.cluster.nodes[node]
        await server.inject_xid(index, xid)
        await self.pass_hours(hours)
        await self.gpus[node].clear_fault(server.gpus[index])
        await self.cluster.settle()

    async def output(self, *arguments):
        done = await call_ctl("--kubeconfig", self.cluster.kubeconfig, "report", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def report(self, since):
        return json.loads(await self.output(f"--since={since}", "-o", "json"))


@pytest.fixture
async def fleet(loop_errors):
    async with (
        FakeCluster(nodes=2, gpus=2, clock=FakeClock(frozen=True)) as cluster,
        contextlib.AsyncExitStack() as stack,
    ):
        fleet = Fleet(cluster)
        for name, server in cluster.nodes.items():
            fleet.kubelets[name] = await stack.enter_async_context(server.kubelet())
            fleet.gpus[name] = (await stack.enter_async_context(server.clientset())).device_v1alpha1.gpus
        yield fleet
