"""Replays a real fleet's GPU faults on fake nodes, and compares `device-ctl report` with sums taken from the file.

    python -m benchmarks.trace TRACE

TRACE is fault_trace.json of stepfun-ai/InfiniteHBD-Trace. It names nodes and no GPUs, so each node that has a fault in
the first 90 days gets one GPU. Each fault is an Xid, and its end a person's `clear`. It exits with 1 if they differ.
"""

import asyncio
import contextlib
import json
import logging
import sys
from collections import Counter
from pathlib import Path

from deviceapi_fake import FakeClock, FakeCluster
from tests.support.commands import call_ctl

DAY = 86_400
END = 90 * DAY


def read(path: str) -> list[tuple[int, str, bool]]:
    """Returns each second, node and whether a fault starts, in order."""
    events = [each for each in json.loads(Path(path).read_bytes()) if each["fault_type"]["Class"] == "GPU"]
    timed = [(round(each["event_time"] * DAY), each["node_id"], each["event_type"] == "fault_start") for each in events]
    return sorted((each for each in timed if each[0] < END), key=lambda each: each[0])


def from_the_file(events: list[tuple[int, str, bool]]) -> dict[str, tuple[int, int]]:
    """Returns each node's faults and seconds out. A node is out while any of its faults is open."""
    open_faults, faults, seconds = Counter[str](), Counter[str](), Counter[str]()
    for time, node, starts in events:
        was_out = open_faults[node] > 0
        open_faults[node] += 1 if starts else -1
        if was_out != (open_faults[node] > 0):
            faults[node] += starts
            seconds[node] += (END - time) * (1 if starts else -1)
    return {node: (faults[node], seconds[node]) for node in faults}


async def from_the_report(events: list[tuple[int, str, bool]]) -> dict[str, tuple[int, int]]:
    ids = list(dict.fromkeys(node for _, node, _ in events))
    clock = FakeClock(frozen=True)
    async with FakeCluster(nodes=len(ids), gpus=1, clock=clock) as cluster, contextlib.AsyncExitStack() as stack:
        names = dict(zip(ids, cluster.nodes, strict=True))
        clients = {id: await stack.enter_async_context(cluster.nodes[name].clientset()) for id, name in names.items()}
        open_faults, now = Counter[str](), 0
        for time, id, starts in events:
            clock.advance(time - now)
            now, server = time, cluster.nodes[names[id]]
            open_faults[id] += 1 if starts else -1
            if starts:
                await server.inject_xid(0, 48)
            elif not open_faults[id]:
                await clients[id].device_v1alpha1.gpus.clear_fault(server.gpus[0])
        clock.advance(END - now)
        await cluster.settle(300)
        done = await call_ctl("--kubeconfig", cluster.kubeconfig, "report", "--since=90d", "-o", "json")
    rows = {row["node"]: row for row in json.loads(done.stdout)["gpus"]}
    return {id: (rows[name]["faults"], round(rows[name]["lostHours"] * 3600)) for id, name in names.items()}


def main() -> None:
    logging.disable(logging.WARNING)
    events = read(sys.argv[1])
    wanted, found = from_the_file(events), asyncio.run(from_the_report(events))
    for title, figures in (("the file", wanted), ("the report", found)):
        faults, seconds = map(sum, zip(*figures.values(), strict=True))
        print(f"{title}: {faults} faults on {len(figures)} nodes, {seconds / 3600:.3f} GPU-hours lost")
    sys.exit(wanted != found)


if __name__ == "__main__":
    main()
