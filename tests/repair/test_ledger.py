"""The stored state of a repair, in each format."""

import json
from datetime import UTC, datetime

import pytest

from deviceapi.internal.fleet.needs import Remedy
from deviceapi.v1alpha1 import Gpu, ObjectMeta
from deviceapi_agent._repair import ledger
from deviceapi_agent._repair.ledger import ANNOTATION, Attempt, Draining, Idle, Ledger, Rebooting, Resetting, Wait

NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)
HISTORY = {
    "number": 3,
    "attempts": [{"remedy": "reset", "time": "2026-05-01T12:00:00Z", "boot_id": "b", "failure": "no"}],
    "owes_burn_in": True,
    "answered": ["RESTART_BM"],
    "unreported_failures": ["0/1"],
}
SINCE_NOON = {"waiting_since": "2026-05-01T12:00:00Z"}


def read(text):
    return ledger.ledger_of(Gpu(metadata=ObjectMeta(annotations={ANNOTATION: text})))


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"given_up": "why", "drained_for": "reset", "faults_at_reset": "ab"}, Idle(given_up="why")),
        ({"step": "draining"}, Draining(remedy=Remedy.RESET)),
        (
            {"step": "draining", "drained_for": "reboot", "given_up": "a pod", "is_waiting_passively": True}
            | SINCE_NOON,
            Draining(remedy=Remedy.REBOOT, timed_out_on="a pod", wait=Wait(NOON, is_passive=True)),
        ),
        ({"step": "draining"} | SINCE_NOON, Draining(remedy=Remedy.RESET, evicting_since=NOON)),
        ({"step": "resetting", "job": "0f", "faults_at_reset": "ab"}, Resetting(command_id="0f", faults_digest="ab")),
        ({"step": "rebooting"} | SINCE_NOON, Rebooting(wait=Wait(NOON))),
        ({"step": "testing", "job": "0f", "lost_burn_ins": 1}, ledger.Testing(command_id="0f", runs_without_verdict=1)),
    ],
)
def test_each_state_of_format_1_is_migrated_whole(fields, state):
    migrated = read(json.dumps(HISTORY | fields))
    assert migrated == Ledger(
        state=state,
        number=3,
        attempts=(Attempt(Remedy.RESET, NOON, "b", failure="no"),),
        owes_burn_in=True,
        answered=("RESTART_BM",),
        unreported_failures=("0/1",),
    )
    assert json.loads(migrated.encoded())["format"] == 2
    assert not isinstance(json.loads(migrated.encoded())["step"], str)  # So that a reader of format 1 refuses it.
    assert read(migrated.encoded()) == migrated


def test_a_gpu_with_no_annotation_is_idle():
    assert ledger.ledger_of(Gpu()) == Ledger()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format": 3}',
        '{"step": "dancing"}',
        '{"waiting_since": "noon"}',
        '{"owes_burn_in": true}',
        '{"format": 2, "step": {"name": "rebooting"}}',
        json.dumps(HISTORY | {"step": "resetting", "job": "../../etc/passwd"}),
    ],
)
def test_repair_gives_up_on_a_ledger_that_it_cannot_trust(text):
    assert read(text) == Ledger(state=Idle(given_up=f"its annotation {ANNOTATION} cannot be read"))
