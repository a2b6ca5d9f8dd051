import pytest

from deviceapi_client import InformerFactory
from thermal_monitor import thermal_monitor


@pytest.mark.asyncio
@pytest.mark.device_server(gpus=2)
async def test_a_gpu_is_out_from_five_minutes_hot_to_five_minutes_cool(device_server, device_clientset, device_kubelet):
    async with InformerFactory(device_clientset) as informers, thermal_monitor(device_clientset, informers):
        for is_hot, before, after in ((True, 2, 1), (False, 1, 2)):
            await device_server.set_vitals(0, thermal_slowdown=is_hot)
            await device_server.run_for(270)
            assert device_kubelet.allocatable() == before
            await device_server.run_for(30)
            assert device_kubelet.allocatable() == after
