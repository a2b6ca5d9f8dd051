"""Synchronous tests of training_job.py. They need only pytest."""

import json

import pytest

import training_job
from deviceapi_client.job import HARDWARE_EXIT_CODE, Unhealthy


def test_it_saves_and_stops_when_its_gpu_fails(device_pod, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(training_job, "take_a_step", lambda: device_pod.inject_xid(48))

    assert training_job.train(tmp_path / "checkpoint", steps=10_000) == HARDWARE_EXIT_CODE
    assert json.loads((tmp_path / "checkpoint").read_text())["step"] > 0
    assert "Xid 48" in capsys.readouterr().out


def test_it_does_not_start_on_a_faulty_gpu(device_pod, tmp_path):
    device_pod.inject_xid(79)

    with pytest.raises(Unhealthy, match="fallen off the bus"):
        training_job.train(tmp_path / "checkpoint", steps=1)
