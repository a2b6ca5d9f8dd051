import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceapi.errors import Invalid
from deviceapi.objects import to_wire
from deviceapi.selectors import Selector, matches_labels
from deviceapi.v1alpha1 import Gpu
from tests.support.helpers import plain_gpu

LABELS = {"pool": "a", "example.com/rank": "5", "blank": "", "in": "in"}
GPU = plain_gpu("g", "x,y=z", **LABELS)


@pytest.mark.parametrize(
    ("selector", "matches"),
    {
        "": True,
        "pool=a": True,
        " pool == a ": True,
        "pool=b": False,
        "pool!=b": True,
        "absent!=b": True,
        "absent=": False,
        "blank=": True,
        "pool": True,
        "!pool": False,
        "! absent": True,
        "pool in (b, a)": True,
        "pool in(b)": False,
        "blank in ()": True,
        "pool notin (a)": False,
        "absent notin (a)": True,
        "in in (in)": True,
        "example.com/rank>4,example.com/rank<6": True,
        "example.com/rank>5": False,
        "pool>1": False,
        "pool in (a,b),!absent,blank": True,
    }.items(),
)
def test_label_selectors_follow_kubernetes(selector, matches):
    assert matches_labels(selector, LABELS) is matches


@pytest.mark.parametrize(
    "selector",
    [
        "=a",
        "a=b=c",
        "a,",
        ",a",
        "a,,b",
        "a b",
        "!a=b",
        "a in b",
        "a in (b",
        "a>b",
        "a=-",
        "a/b/c",
        "é",
        "a=" + "b" * 64,
    ],
)
def test_a_malformed_label_selector_is_refused(selector):
    with pytest.raises(Invalid, match="label selector"):
        matches_labels(selector, {})


@pytest.mark.parametrize(
    ("selector", "matches"),
    {
        "metadata.name=g": True,
        "metadata.name==g,metadata.name!=h": True,
        "metadata.name!=g": False,
        r"spec.uuid=x\,y\=z": True,
        "status.discovered=false": True,
        "status.hardware.index=0": True,
        "status.recommendedAction=": True,
    }.items(),
)
def test_field_selectors_judge_dataclasses_and_wire_messages_alike(selector, matches):
    parsed = Selector(Gpu._kind, "", selector)
    assert parsed.matches(GPU) == matches
    assert parsed.matches(to_wire(GPU)) == matches


def test_an_unset_optional_field_is_empty_rather_than_zero():
    for obj in (GPU, to_wire(GPU)):
        assert not Selector(Gpu._kind, "", "status.hardware.numaNode=0").matches(obj)
        assert Selector(Gpu._kind, "", "status.hardware.numaNode=").matches(obj)


@pytest.mark.parametrize(
    "selector",
    [
        "name=g",
        "metadata.name",
        "metadata=x",
        "metadata.labels=x",
        "status.conditions.type=x",
        r"spec.uuid=\x",
        "spec.uuid=a=b",
    ],
)
def test_a_malformed_field_selector_is_refused(selector):
    with pytest.raises(Invalid, match="field selector"):
        Selector(Gpu._kind, "", selector)


def test_a_selector_past_the_limit_is_refused():
    with pytest.raises(Invalid, match="the limit is 4096"):
        matches_labels("a," * 5000, {})


pieces = ["pool", "a", "5", " in ", "notin", "metadata.name", "spec.", "uuid", *"=!<>(), \\/\n\0é"]


@given(st.lists(st.sampled_from(pieces), max_size=10).map("".join))
def test_any_text_is_either_refused_or_gives_a_verdict(text):
    for labels, fields in ((text, ""), ("", text)):
        with contextlib.suppress(Invalid):
            parsed = Selector(Gpu._kind, labels, fields)
            assert parsed.matches(GPU) is parsed.matches(to_wire(GPU))
