"""Which of its Node's labels the admission policy lets an agent change, to pause monitors."""

import pytest

from deviceapi import errors
from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Cluster
from deviceapi_agent._repair.monitors.labels import FEATURE_DISCOVERY, MONITORS, PAUSED, PAUSED_UNTIL
from deviceapi_deploy import _agent as manifests
from tests.support.helpers import until
from tests.support.real_cluster import ACCOUNT, NAMESPACE

DEPLOY = "nvidia.com/gpu.deploy."
EXPORTER = DEPLOY + "dcgm-exporter"


@pytest.mark.e2e
async def test_an_agent_may_pause_monitors_only_with_repair_on_and_may_always_resume_them(real):
    async with Cluster(str(real.server.folder / "node-0.kubeconfig"), None, "tests", Clock()) as api:

        async def may_change(key, old, new, node="node-0", part="/status"):
            path = f"/api/v1/nodes/{node}"
            await real.admin.patch(path, {"metadata": {"labels": {key: old}}})
            try:
                written = await api.patch(path + part, {"metadata": {"labels": {key: new}}})
            except errors.Forbidden:
                return False
            assert written["metadata"].get("labels", {}).get(key) == new
            return True

        async def may_not_pause():
            return not await may_change(EXPORTER, "true", PAUSED)

        for manifest in manifests.rights(ACCOUNT, NAMESPACE, manifests.Options(repairs=True)):
            await real.apply(manifest)
        await until(lambda: may_change(EXPORTER, "true", PAUSED))
        assert await may_change(PAUSED_UNTIL, None, "20270101T000000Z")
        for key in (*MONITORS, FEATURE_DISCOVERY):
            assert await may_change(key, "true", PAUSED)
            assert await may_change(key, PAUSED, "true")
        for off in (None, "false", "paused-for-mig-change", f"{PAUSED}_paused-for-driver-upgrade"):
            assert not await may_change(EXPORTER, off, "true")
            assert not await may_change(EXPORTER, off, PAUSED)
            assert not await may_change(EXPORTER, "true", off)
        for name in ("driver", "container-toolkit", "device-plugin", "client", "mig-manager"):
            assert not await may_change(DEPLOY + name, "true", PAUSED)
            assert not await may_change(DEPLOY + name, PAUSED, "true")
        assert not await may_change("nvidia.com/gpu.product", "a", "b")
        assert not await may_change(EXPORTER, "true", PAUSED, node="node-1")
        assert not await may_change(EXPORTER, "true", PAUSED, part="")

        await real.kubectl("delete", "clusterrolebinding", f"{ACCOUNT}-repairer")
        await until(may_not_pause)
        assert not await may_change(PAUSED_UNTIL, None, "20270101T000000Z")
        assert await may_change(EXPORTER, PAUSED, "true")
        assert await may_change(PAUSED_UNTIL, "20270101T000000Z", None)
