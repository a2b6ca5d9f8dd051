"""Runs each group of measurements in a fresh process, and prints the tables of docs/performance.md."""

import json
import subprocess
import sys

from benchmarks.abuse import STORES
from benchmarks.common import BACKLOG, WATCHERS, WRITERS, Figures
from benchmarks.evictions import POD_COUNTS
from benchmarks.kernel_log import SIZES_KIB
from benchmarks.scaling import SIZES


def measure(group: str) -> Figures:
    print(f"measuring: {group}", file=sys.stderr, flush=True)
    done = subprocess.run([sys.executable, "-m", f"benchmarks.{group}"], stdout=subprocess.PIPE, check=True)
    return dict(json.loads(done.stdout))


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value >= 10 else f"{value:.2g}"


def table(header: str, rows: list[tuple[object, ...]]) -> None:
    titles = header.split("|")
    for row in (titles, ["---"] * len(titles), *rows):
        print(f"| {' | '.join(number(cell) if isinstance(cell, float) else str(cell) for cell in row)} |")
    print()


def ratio(figures: Figures, key: str) -> str:
    return f"{number(figures[key])} ({number(figures[f'{key} low'])}-{number(figures[f'{key} high'])})"


def beside_the_peers(turns: Figures) -> None:
    works = {
        "to handler": "Write to the informer's handler, p50, ms",
        "drain": f"Draining {BACKLOG:,} events, a second",
        "one writer": "Durable writes a second, one writer",
        "many writers": f"Durable writes a second, {WRITERS} writers",
        "fan-out": f"One write reaching {WATCHERS} watchers, p50, ms",
    }

    def faster_peer(work: str) -> str:
        is_a_time = work.endswith(("to handler", "fan-out"))
        return (min if is_a_time else max)(("peer", "lightkube"), key=lambda peer: turns[f"{work}: {peer}"])

    def sides(work: str) -> tuple[object, ...]:
        measured = (turns[f"{work}: {side}"] for side in ("us", "peer", "lightkube"))
        return *measured, ratio(turns, f"{work}: us/{faster_peer(work)}")

    def floor(work: str) -> tuple[object, ...]:
        if f"{work}: floor" not in turns:
            return "", ""
        return turns[f"{work}: floor"], ratio(turns, f"{work}: floor/{faster_peer(work)}")

    table(
        f"Work, on {turns['bytes']} bytes|Us|Official|lightkube|Us to the faster|Floor|Floor to the faster",
        [(title, *sides(work), *floor(work)) for work, title in works.items()],
    )
    table(
        f"Work, on {turns['full bytes']} bytes|Us|Official|lightkube|Us to the faster",
        [(title, *sides(f"full {work}")) for work, title in works.items()],
    )


def beside_the_floor(turns: Figures, plugin: Figures) -> None:
    def row(title: str, key: str, floor: str, when: str = "") -> tuple[object, ...]:
        floor_ms = plugin[f"{floor}{when} ms"]
        return title, plugin[key], f"{number(floor_ms)} ({floor})", plugin[key] / floor_ms

    table(
        "Work, ms|Us|Floor|Ratio",
        [
            (
                "Write to the handler, in memory, p50",
                turns["in memory: us"],
                f"{number(turns['in memory: floor'])} (empty call)",
                turns["in memory: us/floor"],
            ),
            row("Allocate, p50", "allocate ms", "empty call"),
            row("Preferred allocation, 4 of 8, p50", "prefer ms", "empty call"),
            row("The same, the first, uncached call", "first prefer ms", "empty call"),
            row("Start to the kubelet's first device list", "start ms", "import grpc", " between starts"),
            row("Importing the SDK", "import sdk alone ms", "import grpc"),
            row("The same, with pydantic installed", "import sdk ms", "import grpc"),
        ],
    )


def the_rest(turns: Figures, plugin: Figures, scaling: Figures) -> None:
    bare, peer = number(plugin["floor resident MiB"]), number(turns["peer resident MiB"])
    writes, with_a_pod = number(plugin["loaded writes/s"]), number(plugin["idle % with a pod"])
    decoding = f"{ratio(turns, 'drain: decoding/peer')} times the official client's drain"
    table(
        "Work|Us|Beside",
        [
            ("Xid to Unhealthy at the kubelet, p50, ms", plugin["xid ms"], ""),
            ("Allocate under load, p99, ms", plugin["loaded allocate p99 ms"], f"{writes} writes a second"),
            ("The slowest preferred allocation on 16 GPUs, ms", plugin["slowest choice ms"], ""),
            ("Server memory, 8 GPUs, MiB", plugin["resident MiB"], f"bare grpc.aio {bare}; the peers' servers {peer}"),
            ("Idle server with 10 watchers, % of a core", plugin["idle %"], f"{with_a_pod} while a pod holds a GPU"),
            ("SIGTERM to exit, with a hung driver, ms", plugin["sigterm ms"], ""),
            (
                "Informer watching again after the server's return, worst, ms",
                scaling["recovery ms"],
                "outages of up to 60 s",
            ),
            ("Starting all three pytest fixtures, p50, ms", scaling["fixtures ms"], ""),
            ("Decoding alone, objects a second", turns["drain: decoding"], decoding),
        ],
    )
    columns = ("sync ms", "MiB", "get us", "index us")
    table(
        "Objects|Sync, ms|Cache, MiB|Lister get, µs|Index look-up, µs",
        [(f"{size:,}", *(scaling[f"{size} {each}"] for each in columns)) for size in SIZES],
    )


def a_full_kernel_log(log: Figures) -> None:
    rows: list[tuple[object, ...]] = [(f"{kib:,} KiB", log[f"{kib} %"], log[f"{kib} s"]) for kib in SIZES_KIB[1:]]
    table("Kernel log|Idle server, % of a core|Seconds between reads", [("Not read", log["0 %"], ""), *rows])


def the_guard(guard: Figures) -> None:
    works = {
        "A step without it, ms": "bare ms",
        "What it adds to a step, ms": "added ms",
        "Time inside `should_stop()`, ms": "call ms",
    }
    table("`Guard`|Measured", [(title, guard[key]) for title, key in works.items()])


def a_job(job: Figures) -> None:
    steps = {
        "import": "Importing `deviceapi_client.job`",
        "this_pod": "And `this_pod()`",
        "watching": "And `on_unhealthy`, until it has heard of a standing fault",
    }
    table(
        "Added to a job by|Time, ms|Memory, MiB|Threads|Processes",
        [
            (title, job[f"{step} ms"], job[f"{step} MiB"], int(job[f"{step} threads"]), int(job[f"{step} processes"]))
            for step, title in steps.items()
        ],
    )


def under_abuse(abuse: Figures) -> None:
    columns = ("allocate p99 ms", "allocate worst ms", "xid ms", "cordon ms", "peak MiB")
    table(
        "Store|Allocate p99, ms|Its worst, ms|Xid to the kubelet, ms|Cordon to the kubelet, ms|Peak memory, MiB",
        [(store, *(abuse[f"{store}: {each}"] for each in columns)) for store in STORES],
    )


def the_fleet(fleet: Figures) -> None:
    works = {
        "Writes a minute of a quiet node with pods on its GPUs": "quiet writes",
        "Further writes for a storm of 600 Xids in 5 minutes": "storm writes",
        "Writes besides its Lease when an agent starts after a kill": "writes after a kill",
        "The same, for a graceful stop and a start together": "writes for a stop",
        "Xid to a cluster informer's handler, p50, ms": "xid ms",
        "Cordon to the kubelet, p50, ms": "cordon ms",
        "`device-ctl --cluster get gpus --not-ready`, s": "not ready s",
        "`device-ctl --cluster report -o html`, s": "report s",
        "A typed informer's sync, s": "us sync s",
        "The official client's, s": "peer sync s",
        "lightkube's list, s": "lightkube sync s",
        "That informer's peak memory, MiB": "us sync MiB",
        "The official client's, MiB": "peer sync MiB",
        "lightkube's, MiB": "lightkube sync MiB",
        "Server and agent together, idle, MiB": "idle MiB",
    }
    table("Across the fleet|Measured", [(title, fleet[key]) for title, key in works.items()])
    costs = {
        "A Lease's renewal, CPU ms": "renewal ms",
        "A change of one GPU's status, CPU ms": "change ms",
        "Further for that change, for each 1,000 agents that watch, CPU ms": "watchers ms",
        "An agent's start, CPU ms": "start ms",
        "Memory for each 1,000 GPUs, with their nodes' objects, MiB": "cluster MiB",
        "One GPU's resource as JSON, bytes": "bytes",
    }
    table("Cost to kube-apiserver and etcd|Measured", [(title, fleet[key]) for title, key in costs.items()])


def silent_nodes(controller: Figures) -> None:
    works = {
        "The first node is marked after, s": "first node s",
        "Nodes marked within a minute": "nodes in a minute",
        "The last is marked after, s": "last node s",
        "Writes": "writes",
        "Its CPU time for all that, s": "CPU s",
        "Its memory at rest, MiB": "idle MiB",
        "At its peak, MiB": "peak MiB",
    }
    table("`device-controller`|Measured", [(title, controller[key]) for title, key in works.items()])


def confined_evictions(evictions: Figures) -> None:
    setups = {"none": "None", "unselective": "Ours without its object selector", "ours": "Ours"}
    table(
        "Pods in the namespace|Policy|Another user's eviction, CPU ms|An agent's, CPU ms",
        [
            (f"{count:,}", title, *(evictions[f"{count} {setup} {who} ms"] for who in ("others", "agent")))
            for count in POD_COUNTS
            for setup, title in setups.items()
        ],
    )


def as_a_dra_driver(dra: Figures) -> None:
    table(
        "As a DRA driver|Measured",
        [
            ("Xid to a watcher of the slice, p50, ms", dra["fault ms"]),
            ("Prepare, p50, ms", dra["prepare ms"]),
            ("Writes of a quiet node with a claim, in 65 s", int(dra["quiet writes"])),
            ("Server memory, MiB", dra["MiB"]),
        ],
    )


def main() -> None:
    turns, plugin, scaling = map(measure, ("side_by_side", "plugin", "scaling"))
    beside_the_peers(turns)
    beside_the_floor(turns, plugin)
    the_rest(turns, plugin, scaling)
    if kernel_log := measure("kernel_log"):
        a_full_kernel_log(kernel_log)
    table("HTTP library|Added memory, MiB", list(measure("http_servers").items()))
    a_job(measure("job"))
    the_guard(measure("guard"))
    under_abuse(measure("abuse"))
    the_fleet(measure("fleet"))
    silent_nodes(measure("controller"))
    confined_evictions(measure("evictions"))
    as_a_dra_driver(measure("dra"))


main()
