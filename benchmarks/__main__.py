"""Runs each group of measurements in a fresh process, and prints the tables of docs/performance.md."""

import json
import subprocess
import sys

from benchmarks.abuse import STORES
from benchmarks.common import BACKLOG, WATCHERS, WRITERS, Figures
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


def beside_the_peer(turns: Figures) -> None:
    works = {
        "to handler": ("Write to the informer's handler, p50, ms", "0.4 or less"),
        "drain": (f"Draining {BACKLOG:,} events, a second", "4 or more"),
        "one writer": ("Durable writes a second, one writer", "4 or more"),
        "many writers": (f"Durable writes a second, {WRITERS} writers", ""),
        "fan-out": (f"One write reaching {WATCHERS} watchers, p50, ms", ""),
    }

    def sides(work: str) -> tuple[object, ...]:
        return turns[f"{work}: us"], turns[f"{work}: peer"], ratio(turns, f"{work}: us/peer")

    def floor(work: str) -> tuple[object, ...]:
        return (turns[f"{work}: floor"], ratio(turns, f"{work}: floor/peer")) if f"{work}: floor" in turns else ("", "")

    table(
        f"Work, on {turns['bytes']} bytes|Us|Peer|Us to peer|Target|Floor|Floor to peer",
        [(title, *sides(work), target, *floor(work)) for work, (title, target) in works.items()],
    )
    table(
        f"Work, on {turns['full bytes']} bytes|Us|Peer|Us to peer",
        [(title, *sides(f"full {work}")) for work, (title, _) in works.items()],
    )


def beside_the_floor(turns: Figures, plugin: Figures) -> None:
    def row(title: str, figures: Figures, key: str, floor: str, target: float | str) -> tuple[object, ...]:
        return (
            title,
            figures[key],
            f"{number(figures[floor])} ({floor.removesuffix(' ms')})",
            figures[key] / figures[floor],
            target,
        )

    table(
        "Work, ms|Us|Floor|Ratio|Target ratio",
        [
            (
                "Write to the handler, in memory, p50",
                turns["in memory: us"],
                f"{number(turns['in memory: floor'])} (empty call)",
                turns["in memory: us/floor"],
                2.5,
            ),
            row("Allocate, p50", plugin, "allocate ms", "empty call ms", 1.3),
            row("Preferred allocation, 4 of 8, p50", plugin, "prefer ms", "empty call ms", 2.0),
            row("The same, the first, uncached call", plugin, "first prefer ms", "empty call ms", ""),
            row("Start to the kubelet's first device list", plugin, "start ms", "import grpc ms", 4.0),
            row("Importing the SDK", plugin, "import sdk alone ms", "import grpc ms", 2.5),
            row("The same, with pydantic installed", plugin, "import sdk ms", "import grpc ms", ""),
        ],
    )


def the_rest(turns: Figures, plugin: Figures, scaling: Figures) -> None:
    bare, peer = number(plugin["floor resident MiB"]), number(turns["peer resident MiB"])
    memory = f"bare grpc.aio {bare}; the peer's servers {peer}"
    table(
        "Work|Us|Target|Beside",
        [
            ("Xid to Unhealthy at the kubelet, p50, ms", plugin["xid ms"], 3, ""),
            (
                "Allocate under load, p99, ms",
                plugin["loaded allocate p99 ms"],
                50,
                f"{number(plugin['loaded writes/s'])} writes a second",
            ),
            ("The slowest preferred allocation on 16 GPUs, ms", plugin["slowest choice ms"], 50, ""),
            ("Server memory, 8 GPUs, MiB", plugin["resident MiB"], 70, memory),
            (
                "Idle server with 10 watchers, % of a core",
                plugin["idle %"],
                0.7,
                f"{number(plugin['idle % with a pod'])} while a pod holds a GPU",
            ),
            ("SIGTERM to exit, with a hung driver, ms", plugin["sigterm ms"], "2,000", ""),
            (
                "Informer watching again after the server's return, worst, ms",
                scaling["recovery ms"],
                "1,000",
                "outages of up to 60 s",
            ),
            ("Starting all three pytest fixtures, p50, ms", scaling["fixtures ms"], 100, ""),
            (
                "Decoding alone, objects a second",
                turns["drain: decoding"],
                "",
                f"{ratio(turns, 'drain: decoding/peer')} times the peer's drain",
            ),
        ],
    )
    columns = ("sync ms", "collector ms", "MiB", "get us", "index us")
    table(
        "Objects|Sync, ms|Of that, Python's collector|Cache, MiB|Lister get, µs|Index look-up, µs",
        [(f"{size:,}", *(scaling[f"{size} {each}"] for each in columns)) for size in SIZES],
    )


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
    def beside(what: str) -> str:
        return f"the official client's {number(fleet[f'peer sync {what}'])}"

    table(
        "Across the fleet|Us|Target",
        [
            ("Writes a minute of a quiet node with pods on its GPUs", fleet["quiet writes"], 1),
            ("Further writes for a storm of 600 Xids in 5 minutes", fleet["storm writes"], 2),
            ("Writes besides its Lease when an agent starts after a kill", fleet["writes after a kill"], 0),
            ("The same, for a graceful stop and a start together", fleet["writes for a stop"], 0),
            ("Xid to a cluster informer's handler, p50, ms", fleet["xid ms"], 100),
            ("Cordon to the kubelet, p50, ms", fleet["cordon ms"], 100),
            ("`device-ctl --cluster get gpus --not-ready`, s", fleet["not ready s"], 3),
            ("A typed informer's sync, s", fleet["us sync s"], f"twice {beside('s')}"),
            ("Its peak memory, MiB", fleet["us sync MiB"], f"under {beside('MiB')}"),
            ("Server and agent together, idle, MiB", fleet["idle MiB"], 130),
        ],
    )
    costs = {
        "A Lease's renewal, CPU ms": "renewal ms",
        "A change of one GPU's status, CPU ms": "change ms",
        "Further for that change, for each 1,000 agents that watch, CPU ms": "watchers ms",
        "An agent's start, CPU ms": "start ms",
        "Memory for each 1,000 GPUs, with their nodes' objects, MiB": "cluster MiB",
        "One GPU's resource as JSON, bytes": "bytes",
    }
    table("Cost to kube-apiserver and etcd|Measured", [(title, fleet[key]) for title, key in costs.items()])


def as_a_dra_driver(dra: Figures) -> None:
    table(
        "As a DRA driver|Us|Target",
        [
            ("Xid to a watcher of the slice, p50, ms", dra["fault ms"], 100),
            ("Prepare, p50, ms", dra["prepare ms"], 30),
            ("Writes of a quiet node with a claim, in 65 s", int(dra["quiet writes"]), 0),
            ("Server memory, MiB", dra["MiB"], 90),
        ],
    )


def main() -> None:
    turns, plugin, scaling = map(measure, ("side_by_side", "plugin", "scaling"))
    beside_the_peer(turns)
    beside_the_floor(turns, plugin)
    the_rest(turns, plugin, scaling)
    a_job(measure("job"))
    under_abuse(measure("abuse"))
    the_fleet(measure("fleet"))
    as_a_dra_driver(measure("dra"))


main()
