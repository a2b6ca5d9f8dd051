"""Unit tests of reconciler.py on the fakes. They need pytest and pytest-asyncio, and never sleep."""

import pytest

from deviceapi_client import InformerFactory
from deviceapi_fake import FakeClientset
from reconciler import LABEL, labeller

pytestmark = pytest.mark.asyncio


async def test_the_label_follows_a_fault(device_server, device_clientset):
    gpus = device_clientset.device_v1alpha1.gpus
    async with InformerFactory(device_clientset) as informers, labeller(device_clientset, informers):
        await device_server.inject_xid(3, 79)
        await device_server.settle()

    labelled = await gpus.list(label_selector=f"{LABEL}=out-of-service")
    assert [gpu.metadata.name for gpu in labelled.items] == [device_server.gpus[3]]


async def test_a_harmless_xid_causes_no_write():
    async with FakeClientset() as clientset, InformerFactory(clientset) as informers, labeller(clientset, informers):
        await clientset.server.settle()
        clientset.actions.clear()

        await clientset.server.inject_xid(0, 13)
        await clientset.server.settle()

        assert clientset.actions == []
