import json

import pytest

from deviceapi_agent._repair.policy import Mode
from tests.support.repair_cluster import BURN_IN, RepairCluster
from tests.support.repair_fixtures import gpus, kubelet, node

__all__ = ["gpus", "kubelet", "node"]  # pytest finds the fixtures that a conftest imports.


class BurnInCluster(RepairCluster):
    """Its agents have --burn-in, and start with `begin`, so that a test can first say how each GPU will do."""

    def __init__(self, *flags, gate=True, **options):
        super().__init__(*(["--burn-in-gate"] if gate else []), *flags, mode=Mode.OFF, **{"gpus": 4} | options)
        self.codes, self.seconds, self.rates = {}, 0, {}
        self.plan = lambda kind, gpu: (self.seconds, self.codes.get(gpu, 0)) if kind == BURN_IN else (0, 0)
        self.report_of = self._report_of

    def _report_of(self, gpu):
        rates = {"from-host": self.rates.get(gpu, 50) * 1e9, "within": 1e12}
        return json.dumps({"verdict": "Passed", "reason": "Passed", "message": "fine", "rates": rates})

    async def begin(self, **policy):
        for name in self.nodes:
            await self.restart_agent(name, **{"is_on": True, "burn_in_command": BURN_IN} | policy)

    def tested(self, node="node-0"):
        """The indexes of the GPUs of each test so far."""
        return [self.nodes[node].gpus.index(run.gpu) for run in self.runs if (run.kind, run.node) == (BURN_IN, node)]

    def running(self):
        return [run.gpu for run in self.runs if run.ends > self.clock.monotonic()]

    async def causes(self, index):
        return [each.cause for each in (await self.gpu(index)).status.burn_ins]


@pytest.fixture
async def cluster(request, loop_errors):
    mark = request.node.get_closest_marker("repair") or pytest.mark.repair.mark
    async with BurnInCluster(*mark.args, **mark.kwargs) as cluster:
        yield cluster
    assert not [run for run in cluster.runs if run.was_held]
