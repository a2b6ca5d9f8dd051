"""Tests thermal_monitor.py on a fake server, whose clock skips the waits."""

import pytest

from thermal_monitor import manager


@pytest.mark.asyncio
@pytest.mark.device_server(gpus=2)
async def test_a_gpu_is_out_from_five_minutes_hot_to_five_minutes_cool(device_server, device_kubelet):
    for is_hot, before, after in ((True, 2, 1), (False, 1, 2)):
        await device_server.set_vitals(0, thermal_slowdown=is_hot)
        async with manager:
            await device_server.run_for(270)
        assert device_kubelet.allocatable() == before
        async with manager:  # A restart of the agent does not start the wait again.
            await device_server.run_for(30)
        assert device_kubelet.allocatable() == after
