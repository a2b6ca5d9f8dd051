import pytest


@pytest.fixture(autouse=True)
def no_operator_variables(monkeypatch):
    monkeypatch.delenv("DEVICE_PLUGIN_IMAGE", raising=False)
    monkeypatch.delenv("VALIDATOR_IMAGE", raising=False)
