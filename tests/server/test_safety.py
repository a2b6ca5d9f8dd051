"""No limit stands in the way of a cordon, an uncordon, a clear, or a write that shrinks an object."""

import pytest

from deviceapi import errors
from deviceapi_server.api import validation
from deviceapi_server.store import transaction
from tests.support.helpers import condition, plain_gpu, statuses

CORDON = condition("OperatorReady", "False", message="it is overheating")


@pytest.fixture
def gpus(device_clientset):
    return device_clientset.device_v1alpha1.gpus


@pytest.mark.parametrize("limit", ["MAX_KIND_BYTES", "MAX_OBJECT_BYTES", "MAX_CONDITIONS"])
async def test_past_a_limit_only_growth_is_refused(device_server, device_kubelet, gpus, monkeypatch, limit):
    name = device_server.gpus[0]
    for type in ("Note", "Other"):
        await gpus.set_condition(name, condition(type, "True", message="x" * 100))
    await gpus.patch(name, {"metadata": {"labels": {"rack": "a"}}})
    await gpus.create(plain_gpu("plain"))
    for module in (validation, transaction):
        monkeypatch.setattr(module, limit, 0, raising=False)

    for other, refused in ((name, condition("More", "True")), ("plain", CORDON)):
        with pytest.raises((errors.Invalid, errors.Forbidden), match="limit"):
            await gpus.set_condition(other, refused)
    await gpus.set_condition(name, CORDON)
    await device_server.inject_xid(name, 48)
    assert not (await gpus.clear_fault(name)).status.faults
    await device_kubelet.wait_for_allocatable(7)

    await gpus.set_condition(name, condition("Note", "True"))
    await gpus.patch(name, {"metadata": {"labels": {"rack": None}}})
    await gpus.remove_condition(name, "Other")
    gpu = await gpus.remove_condition(name, CORDON.type)
    assert statuses(gpu) == dict.fromkeys(["Ready", "NVMLReady", "Note"], "True")
    assert gpu.metadata.labels == {}
    await gpus.delete("plain")


async def test_a_monitors_verdict_is_taken_by_a_full_store(device_server, device_kubelet, gpus, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_KIND_BYTES", 0)
    await gpus.set_condition(device_server.gpus[0], condition("ThermalReady", "False", message="it is at 95 C"))
    await device_kubelet.wait_for_allocatable(7)


async def test_a_cordon_is_still_validated(device_server, gpus):
    with pytest.raises(errors.Invalid, match="the message is past the limit"):
        await gpus.set_condition(device_server.gpus[0], condition(CORDON.type, "False", message="x" * 40_000))
