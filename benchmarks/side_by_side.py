"""The SDK, the peers and the floor, taking turns at each work, so that the machine's moods fall on all of them."""

import asyncio
import inspect
import statistics
import timeit
from collections.abc import Awaitable, Callable

from benchmarks.cluster import cluster
from benchmarks.common import BACKLOG, WRITERS, Figures, report, resident_mib
from benchmarks.floor import Floor, bare_server
from benchmarks.lightkube_peer import Lightkube, connected
from benchmarks.peer import Peer
from benchmarks.sdk import Sdk, serving
from deviceapi.v1alpha1 import Gpu

ROUNDS = 20

Turn = Callable[[], float | Awaitable[float]]


async def in_turn(work: str, rounds: int, **turns: Turn) -> Figures:
    """Each one's median, and the quartiles of its ratio to each other one within a round."""
    results: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            results[name].append(await result if inspect.isawaitable(result := turn()) else result)
    figures = {f"{work}: {name}": statistics.median(each) for name, each in results.items()}
    for one, other in ((one, other) for one in turns for other in turns if one != other):
        ratios = [a / b for a, b in zip(results[one], results[other], strict=True)]
        for quartile, value in zip((" low", "", " high"), statistics.quantiles(ratios), strict=True):
            figures[f"{work}: {one}/{other}{quartile}"] = value
    return figures


async def beside_the_peers(us: Sdk, peer: Peer, lightkube: Lightkube, floor: Floor) -> Figures:
    for each in (us.writes_a_second(1, 1000), floor.writes_a_second(1000)):
        await each  # Until SQLite's log has reached its full length, each commit also syncs the file's size.
    peer.writes_a_second(1, 200)
    await lightkube.writes_a_second(1, 200)

    figures = await in_turn(
        "to handler",
        ROUNDS,
        us=lambda: us.to_handler_ms(80),
        floor=lambda: floor.to_handler_ms(80),
        peer=lambda: peer.to_handler_ms(40),
        lightkube=lambda: lightkube.to_handler_ms(40),
    )
    figures |= await in_turn(
        "one writer",
        ROUNDS,
        us=lambda: us.writes_a_second(1, 150),
        floor=lambda: floor.writes_a_second(150),
        peer=lambda: peer.writes_a_second(1, 50),
        lightkube=lambda: lightkube.writes_a_second(1, 50),
    )
    ours, theirs = await us.latest_version(), peer.latest_version()
    figures |= await in_turn(
        "many writers",
        5,
        us=lambda: us.writes_a_second(WRITERS, BACKLOG // 5),
        peer=lambda: peer.writes_a_second(WRITERS, BACKLOG // 5),
        lightkube=lambda: lightkube.writes_a_second(WRITERS, BACKLOG // 5),
    )
    figures |= await in_turn(
        "drain",
        ROUNDS // 2,
        us=lambda: us.drained_a_second(ours),
        peer=lambda: peer.drained_a_second(theirs),
        lightkube=lambda: lightkube.drained_a_second(theirs),
        floor=floor.messages_a_second,
        decoding=lambda: BACKLOG / timeit.timeit(lambda: Gpu.parse(us.sample), number=BACKLOG),
    )
    figures |= await in_turn(
        "fan-out",
        5,
        us=lambda: us.fan_out_ms(20),
        peer=lambda: peer.fan_out_ms(20),
        lightkube=lambda: lightkube.fan_out_ms(20),
    )
    return figures | {"bytes": len(us.sample)}


async def measure() -> Figures:
    async with bare_server() as floor:
        async with serving("--datastore-endpoint=memory") as us:
            figures = await in_turn(
                "in memory", ROUNDS, us=lambda: us.to_handler_ms(80), floor=lambda: floor.empty_call_ms(80)
            )
        for prefix in ("", "full "):
            with cluster() as (custom, server):
                peer = Peer(custom, full=bool(prefix))
                figures.setdefault("peer resident MiB", sum(map(resident_mib, server.pids)))
                async with serving(full=bool(prefix)) as us, connected(server, full=bool(prefix)) as lightkube:
                    measured = await beside_the_peers(us, peer, lightkube, floor)
                    figures |= {prefix + key: each for key, each in measured.items()}
    return figures


if __name__ == "__main__":
    report(asyncio.run(measure()))
