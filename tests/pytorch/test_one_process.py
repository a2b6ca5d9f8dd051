"""The guard's parts that need no second rank."""

import os
import signal
import time

import pytest

from deviceapi.v1alpha1 import Condition

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def new_guard(torch):
    from deviceapi_client.job.torch import Guard

    before = signal.getsignal(signal.SIGTERM)
    yield Guard
    signal.signal(signal.SIGTERM, before)


def test_a_server_that_comes_late_is_found(device_pod, new_guard, caplog):
    device_pod.run(device_pod.server.stop())
    with new_guard() as guard:
        assert not guard.should_stop()
        with pytest.raises(RuntimeError, match="only once should_stop"):
            guard.exit()
        device_pod.run(device_pod.server.start())
        device_pod.inject_xid(79)
        while not guard.should_stop():
            time.sleep(0.01)
        assert "fallen off the bus" in guard.reason
        with pytest.raises(SystemExit, match="75"):
            guard.exit()
    assert caplog.text.count("The guard cannot see") == 1


def test_sigterm_is_taken_at_the_first_step_and_given_back(device_pod, new_guard):
    before = signal.getsignal(signal.SIGTERM)
    with new_guard() as guard:
        assert signal.getsignal(signal.SIGTERM) == before
        assert not guard.should_stop()
    assert signal.getsignal(signal.SIGTERM) == before
    with new_guard() as guard:
        guard.should_stop()
        os.kill(os.getpid(), signal.SIGTERM)
        assert guard.should_stop()
        assert not guard.is_hardware_at_fault
        with pytest.raises(SystemExit, match="143"):
            guard.exit()


def test_a_guard_that_is_made_too_early_says_so(new_guard, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="after init_process_group"):
        new_guard()


def test_only_a_lasting_slowness_is_a_straggler_and_it_is_said_once(torch, caplog):
    from deviceapi_client.job.torch._stragglers import StragglerDetector

    straggling = StragglerDetector(rank=0)
    for own in (2, 2, 1, 2, 2, 1.3, 1.3, 1.3):
        straggling.judge([own, 1, 1, 0, 0, 0], None)
    assert not caplog.text
    for _ in range(10):
        straggling.judge([1.4, 1, 1, 9], None)
    assert caplog.text.count("straggler:") == 1


def test_on_a_gpu_it_times_kernels_and_waits_for_none(torch, monkeypatch):
    from deviceapi_client.job.torch._stragglers import Stopwatch

    milliseconds = iter([0, 30, 100, 150, 200, 240, 300, None])

    class Event:
        def __init__(self, *, enable_timing):
            assert enable_timing

        def record(self):
            self.time = next(milliseconds)

        def query(self):
            return self.time is not None

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    stopwatch = Stopwatch()
    for _ in range(4):
        with stopwatch.timing():
            pass
        stopwatch.end_step()
    assert stopwatch.take_median() == 0.04


def test_a_warning_stops_a_job_that_asks_for_it_and_counts_against_its_retries(device_pod, new_guard):
    warning = Condition(type="Hot", status="True", recommended_action="CONTACT_SUPPORT")
    device_pod.run(device_pod.clientset.device_v1alpha1.gpus.set_condition(device_pod.gpus[0], warning))
    with new_guard(warnings=True) as guard:
        while not guard.should_stop():
            time.sleep(0.01)
        with pytest.raises(SystemExit) as stop:
            guard.exit()
    assert (stop.value.code, guard.is_hardware_at_fault) == (1, False)


def test_a_sigterm_after_the_last_vote_is_given_back(device_pod, new_guard):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append("SIGTERM"))
    with new_guard() as guard:
        assert not guard.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert not heard
    assert heard == ["SIGTERM"]
