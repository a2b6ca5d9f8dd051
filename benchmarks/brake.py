"""Plays a real fleet's year of faults, and a bad driver, against the default brake's own arithmetic.

    python -m benchmarks.brake TRACE

TRACE is fault_trace.json of stepfun-ai/InfiniteHBD-Trace: 400 nodes over 348 days. It exits with 1 if an ordinary day
trips the brake, or a bad driver does not.
"""

import json
import random
import sys
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from deviceapi.internal.fleet.repairs import FAILURES, REPAIRS, TRIPPED
from deviceapi_agent._repair.limits.brake import after_counting
from deviceapi_agent._repair.policy import Policy

TRACED_NODES = 400
TRACED_DAYS = 348
SEEDS = 100
# A reset follows its eviction, and a reboot its failed reset, by about this long. Each counts the node afresh.
STEP = timedelta(minutes=10)
START = datetime(2026, 1, 1, tzinfo=UTC)


class Fault(NamedTuple):
    day: float
    node: str


class Result(NamedTuple):
    trips: int
    nodes_before_the_first_trip: int


def play(faults: Iterable[Fault], nodes: int, *, resets_fail: bool) -> Result:
    """Every fault gets an eviction and a reset, and a reboot if resets fail. A person resumes each trip at once."""
    policy = Policy()
    limits = {REPAIRS: policy.max_repairs_per_hour, FAILURES: policy.max_failures_per_hour}
    counts = [(0, REPAIRS), (1, REPAIRS), *([(1, FAILURES), (2, REPAIRS)] if resets_fail else [])]
    events = sorted(
        (START + timedelta(days=day) + steps * STEP, node, annotation)
        for day, node in faults
        for steps, annotation in counts
    )
    annotations: dict[str, Any] = {}
    trips = 0
    touched = set()
    for now, node, annotation in events:
        lease = {"metadata": {"annotations": annotations}}
        changes = after_counting(lease, annotation, node, now, limits[annotation].in_fleet_of(nodes))
        trips += TRIPPED in changes
        annotations = {} if TRIPPED in changes else annotations | changes
        if not trips:
            touched.add(node)
    return Result(trips, len(touched))


def copies(faults: list[Fault], shifts: Iterable[float]) -> list[Fault]:
    return [
        Fault((day + shift) % TRACED_DAYS, f"{node}-{copy}")
        for copy, shift in enumerate(shifts)
        for day, node in faults
    ]


def main(trace: Path) -> int:
    starts = [event for event in json.loads(trace.read_text()) if event["event_type"] == "fault_start"]
    faults = [Fault(each["event_time"], each["node_id"]) for each in starts if each["fault_type"]["Class"] == "GPU"]
    print(f"{len(faults)} GPU faults for each {TRACED_NODES} nodes")
    is_right = True
    for nodes in (400, 2000):
        chance = random.Random(nodes)
        count = nodes // TRACED_NODES
        years = [copies(faults, (chance.uniform(0, TRACED_DAYS) for _ in range(count))) for _ in range(SEEDS)]
        # A rollout reaches the whole fleet in ten hours, and breaks every node that it reaches.
        bad_driver = [Fault(number / nodes * 10 / 24, f"node-{number}") for number in range(nodes)]
        for resets_fail in (False, True):
            trips = [play(year, nodes, resets_fail=resets_fail).trips for year in years]
            in_step = play(copies(faults, [0] * count), nodes, resets_fail=resets_fail).trips
            bad = play(bad_driver, nodes, resets_fail=resets_fail)
            print(
                f"{nodes} nodes, {'no reset works' if resets_fail else 'resets work'}: "
                f"{sum(trips)} trips in {SEEDS} years, and {in_step} in a year whose copies fail in step; "
                f"a bad driver trips it after {bad.nodes_before_the_first_trip} nodes"
            )
            is_right &= bool(bad.trips) and not any(trips)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
