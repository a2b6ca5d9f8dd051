import inspect
from pathlib import Path

import pytest

from tests.surface import SURFACES, public_members, public_names


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_public_goes_or_comes_unnoticed(name):
    recorded = set(Path(__file__).with_name(name).read_text().splitlines())
    present = set(SURFACES[name]())
    assert recorded - present == set(), "these would break a released program"
    assert present - recorded == set(), "if these are meant to be public, run: python -m tests.surface"


def test_every_public_class_function_and_method_has_a_docstring():
    for name, value in public_names():
        if name.startswith("deviceapi_client.runtime") or not (inspect.isclass(value) or inspect.isfunction(value)):
            continue
        assert inspect.getdoc(value), name
        for member, item in public_members(value).items() if inspect.isclass(value) else ():
            assert (not isinstance(item, property) and not inspect.isfunction(item)) or inspect.getdoc(
                getattr(value, member)
            ), f"{name}.{member}"
