import copy
import io
import pickle
from datetime import UTC, datetime

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from deviceapi import conditions
from deviceapi.errors import Invalid
from deviceapi.manifests import from_manifest, to_manifest
from deviceapi.v1alpha1 import Condition, Gpu, GpuSpec, GpuStatus, Hardware, Link, ObjectMeta, XidRecord
from tests.support.helpers import condition, plain_gpu

NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)
text, times = st.text(max_size=8), st.datetimes(timezones=st.just(UTC))
any_gpu = st.builds(
    Gpu,
    metadata=st.builds(
        ObjectMeta,
        name=text,
        generation=st.integers(-(2**63), 2**63 - 1),
        creation_timestamp=st.none() | times,
        labels=st.dictionaries(text, text, max_size=3),
    ),
    spec=st.builds(GpuSpec, uuid=text),
    status=st.builds(
        GpuStatus,
        conditions=st.lists(st.builds(Condition, type=text, last_transition_time=st.none() | times), max_size=3),
        xids=st.lists(
            st.builds(XidRecord, count=st.integers(0, 2**64 - 1), times=st.lists(times, max_size=2)), max_size=2
        ),
        hardware=st.builds(
            Hardware, numa_node=st.none() | st.integers(0, 3), links=st.lists(st.builds(Link), max_size=2)
        ),
    ),
)


@given(any_gpu)
def test_every_form_gives_the_same_object_back(gpu):
    assert Gpu.parse(bytes(gpu)) == gpu
    assert Gpu().load(io.BytesIO(bytes(gpu))) == gpu, "betterproto2's own parser disagrees with our converters"
    assert Gpu.from_dict(gpu.to_dict()) == gpu
    assert from_manifest(Gpu, to_manifest(gpu)) == gpu
    assert pickle.loads(pickle.dumps(gpu)) == gpu
    assert copy.deepcopy(gpu) == gpu


def test_the_parts_of_an_object_are_never_none():
    for gpu in (Gpu(), Gpu.parse(b""), Gpu.from_dict({})):
        assert gpu.metadata.name == ""
        assert gpu.spec.uuid == ""
        assert gpu.status.conditions == []
        assert gpu.status.hardware.links == []
    assert Gpu().status is not Gpu().status


def test_fields_are_keyword_only():
    with pytest.raises(TypeError):
        Condition("Ready")


def test_a_copy_shares_nothing_mutable():
    gpu = plain_gpu("a", conditions=[condition("Ready", True)], pool="x")
    other = copy.deepcopy(gpu)
    other.metadata.labels.clear()
    other.status.conditions[0].status = "False"
    other.status.hardware.index = 5
    assert gpu == plain_gpu("a", conditions=[condition("Ready", True)], pool="x")


def test_unknown_fields_survive_conversion_and_copying_at_any_depth():
    unknown = b"\xb8\x3e\x07"  # Field 999, with the value 7.
    in_condition = b"\x0a\x01X" + unknown
    data = b"\x1a" + bytes([len(in_condition) + 2, 0x0A, len(in_condition)]) + in_condition + unknown
    assert bytes(copy.copy(copy.deepcopy(Gpu.parse(data)))) == data


def test_a_manifest_has_kubernetes_shape():
    gpu = Gpu(
        metadata=ObjectMeta(name="a", generation=3),
        status=GpuStatus(conditions=[condition("Ready", True, last_transition_time=NOON)], recommended_action="NONE"),
    )
    assert to_manifest(gpu) == {
        "apiVersion": "device.nvidia.com/v1alpha1",
        "kind": "Gpu",
        "metadata": {"name": "a", "generation": 3},
        "status": {
            "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-02T12:00:00Z"}],
            "recommendedAction": "NONE",
        },
    }


def test_a_manifest_may_hold_the_times_that_yaml_parses():
    manifest = yaml.safe_load("metadata: {name: a, creationTimestamp: 2026-01-02T12:00:00Z, labels: null}")
    assert from_manifest(Gpu, manifest).metadata.creation_timestamp == NOON


@pytest.mark.parametrize(
    ("manifest", "named"),
    [
        ({"kind": "Pod"}, "'Pod' must be 'Gpu'"),
        ({"apiVersion": "v1"}, "device.nvidia.com/v1alpha1"),
        ({"spec": {"uid": "x"}}, '"uid"'),
        ({"metadata": {"generation": "many"}}, "generation"),
        ({"status": {"conditions": [{"status": False}]}}, "status"),
        ([], "must be a mapping"),
    ],
)
def test_a_wrong_manifest_is_refused_by_name(manifest, named):
    with pytest.raises(Invalid, match=named):
        from_manifest(Gpu, manifest)


def test_a_number_where_text_belongs_is_told_to_be_quoted():
    with pytest.raises(Invalid, match=r"uuid field.*; put the value in quotes"):
        from_manifest(Gpu, {"spec": {"uuid": 0}})


def test_setting_a_condition_moves_its_time_only_with_its_status():
    gpu = plain_gpu("a", conditions=[condition("Ready", True, last_transition_time=NOON)])
    assert not conditions.set_condition(gpu, condition("Ready", True))
    assert conditions.set_condition(gpu, condition("Ready", True, reason="Why"))
    assert conditions.find_condition(gpu, "Ready").last_transition_time == NOON
    assert conditions.set_condition(gpu, condition("Ready", False))
    assert conditions.find_condition(gpu, "Ready").last_transition_time > NOON
    assert conditions.is_condition_false(gpu, "Ready")


def test_an_absent_condition_is_neither_true_nor_false():
    gpu = plain_gpu("a", conditions=[condition("Ready", True)])
    assert conditions.remove_condition(gpu, "Ready")
    assert not conditions.remove_condition(gpu, "Ready")
    assert not conditions.is_condition_true(gpu, "Ready")
    assert not conditions.is_condition_false(gpu, "Ready")


def test_a_serializer_of_dataclasses_sees_every_part_of_a_parsed_object():
    gpu = Gpu(status=GpuStatus(hardware=Hardware(index=3)))
    assert msgspec.to_builtins(Gpu.parse(bytes(gpu)))["status"]["hardware"]["index"] == 3
