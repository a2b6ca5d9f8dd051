"""Runs each group of measurements in a fresh process, and prints the tables of docs/performance.md."""

import json
import subprocess
import sys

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


def beside_the_peer(ours: Figures, peer: Figures) -> None:
    works = {
        "to handler ms": ("Write to the informer's handler, p50, ms", "0.4 or less"),
        "drained/s": (f"Draining {BACKLOG:,} events, a second", "4 or more"),
        "writes/s": ("Durable writes a second, one writer", "4 or more"),
        "concurrent writes/s": (f"Durable writes a second, {WRITERS} writers", ""),
        "fan-out ms": (f"One write reaching {WATCHERS} watchers, p50, ms", ""),
    }
    table(
        f"Work|Us, {ours['bytes']} B|Peer|Ratio|Target|Us, {ours['full bytes']:,} B|Peer",
        [
            (title, ours[key], peer[key], ours[key] / peer[key], target, ours[f"full {key}"], peer[f"full {key}"])
            for key, (title, target) in works.items()
        ],
    )


def beside_the_floor(ours: Figures, plugin: Figures) -> None:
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
            row("Write to the handler, in memory, p50", ours, "memory to handler ms", "empty call ms", 2.5),
            row("Allocate, p50", plugin, "allocate ms", "empty call ms", 1.3),
            row("Preferred allocation, 4 of 8, p50", plugin, "prefer ms", "empty call ms", 2.0),
            row("The same, the first, uncached call", plugin, "first prefer ms", "empty call ms", ""),
            row("Start to the kubelet's first device list", plugin, "start ms", "import grpc ms", 4.0),
            row("Importing the SDK", plugin, "import sdk alone ms", "import grpc ms", 2.5),
            row("The same, with pydantic installed", plugin, "import sdk ms", "import grpc ms", ""),
        ],
    )


def the_rest(ours: Figures, peer: Figures, plugin: Figures, scaling: Figures) -> None:
    memory = f"bare grpc.aio {number(plugin['floor resident MiB'])}; the peer's servers {number(peer['resident MiB'])}"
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
            ("Idle server with 10 watchers, % of a core", plugin["idle % of a core"], 0.5, ""),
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
                ours["decoded/s"],
                "",
                f"the floor passes {number(ours['floor messages/s'])} messages a second",
            ),
        ],
    )
    columns = ("sync ms", "MiB", "get us", "index us")
    table(
        "Objects|Sync, ms|Cache, MiB|Lister get, µs|Index look-up, µs",
        [(f"{size:,}", *(scaling[f"{size} {each}"] for each in columns)) for size in SIZES],
    )


def main() -> None:
    ours, peer, plugin, scaling = map(measure, ("sdk", "peer", "plugin", "scaling"))
    beside_the_peer(ours, peer)
    beside_the_floor(ours, plugin)
    the_rest(ours, peer, plugin, scaling)


main()
