import pytest

from tests.support.nvml import StubNode, build_stub


@pytest.fixture(scope="session")
def stub_library(tmp_path_factory):
    return build_stub(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def node(processes, stub_library):
    return StubNode(processes, stub_library)
