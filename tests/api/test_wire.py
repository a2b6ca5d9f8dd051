import json
import os
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool, json_format

from deviceapi.v1alpha1 import Gpu
from deviceapi.wire import device_plugin_v1beta1, device_v1alpha1, pod_resources_v1
from deviceapi_server.api.requests import upgrade_layout
from tests.support import nvidia_schema


@pytest.mark.parametrize("name", sorted(vars(nvidia_schema.current).keys() - {"Empty", "Options"}))
def test_our_messages_are_nvidias_with_additions_from_100_up(name):
    def fields(message):
        return {each.number: (each.name, each.type) for each in message.DESCRIPTOR.fields if each.number < 100}

    assert fields(getattr(device_v1alpha1, name)) == fields(getattr(nvidia_schema.current, name))


@pytest.mark.skipif("WIRE_RECORDINGS" not in os.environ, reason="WIRE_RECORDINGS names no file of recorded messages")
def test_the_bytes_agree_with_recordings_of_nvidias_schema():
    samples = [json.loads(line) for line in Path(os.environ["WIRE_RECORDINGS"]).read_text().splitlines()]
    assert {sample["layout"] for sample in samples} == {"current", "first"}
    for sample in samples:
        message, data = getattr(device_v1alpha1, sample["message"]), bytes.fromhex(sample["hex"])
        if sample["layout"] == "current":
            assert json_format.ParseDict(sample["json"], message()).SerializeToString() == data
            assert json_format.MessageToDict(message.FromString(data)) == sample["json"]
        else:
            upgrade_layout(request := message.FromString(data))
            options = sample["json"]["opts"]
            assert request.namespace == options.get("namespace", "")
            assert request.opts.resource_version == options.get("resourceVersion", "")
        if sample["message"] == "Gpu":
            assert bytes(Gpu.from_dict(sample["json"])) == data


@pytest.mark.parametrize("message", [device_plugin_v1beta1.Device, pod_resources_v1.Pod, device_v1alpha1.Gpu])
def test_our_schemas_leave_the_default_pool_to_users(message):
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName(message.DESCRIPTOR.full_name)
