"""Unit tests of reconciler.py on the fakes. They need pytest and pytest-asyncio, and never sleep."""

import pytest

from reconciler import LABEL, manager

pytestmark = pytest.mark.asyncio


async def test_the_label_follows_a_fault(device_server, device_clientset):
    async with manager:
        await device_server.inject_xid(3, 79)
        await device_server.settle()

    labelled = await device_clientset.device_v1alpha1.gpus.list(label_selector=f"{LABEL}=out-of-service")
    assert [gpu.metadata.name for gpu in labelled.items] == [device_server.gpus[3]]


async def test_a_write_that_fails_is_tried_again(device_server, device_clientset):
    device_server.fail_calls("patch", times=3)
    async with manager:
        await device_server.run_for(1)

    assert len((await device_clientset.device_v1alpha1.gpus.list(label_selector=LABEL)).items) == 8
