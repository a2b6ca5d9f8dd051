"""The work of `sdk.py`, through the official `kubernetes` client."""

import contextlib
import functools
import itertools
import logging
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

from kubernetes import informer, watch

from benchmarks.cluster import KIND
from benchmarks.common import BACKLOG, WATCHERS, WRITERS, median_ms, next_message, sample_gpu
from deviceapi.manifests import to_manifest

logging.getLogger("kubernetes.informer").setLevel(logging.CRITICAL)  # It reports its own stop as an error.


def _ready(gpu: dict[str, Any]) -> Any:
    return next(each for each in gpu["status"]["conditions"] if each["type"] == "Ready")


class Peer:
    def __init__(self, custom: Any, *, full: bool) -> None:
        self._custom = custom
        self._objects = [
            custom.create_cluster_custom_object(*KIND, to_manifest(sample_gpu(number, full=full)))
            for number in range(WRITERS)
        ]

    def latest_version(self) -> str:
        return str(self._custom.list_cluster_custom_object(*KIND)["metadata"]["resourceVersion"])

    def to_handler_ms(self, count: int) -> float:
        @functools.wraps(self._custom.list_cluster_custom_object)
        def list_gpus(**options: Any) -> Any:
            """SharedInformer reads a list by attribute, and a custom one is a dict."""
            listed = self._custom.list_cluster_custom_object(*KIND, **options)
            if options.get("watch"):
                return listed
            version = listed["metadata"]["resourceVersion"]
            return SimpleNamespace(items=listed["items"], metadata=SimpleNamespace(resource_version=version))

        arrivals, synced, shared = queue.Queue[float](), threading.Event(), informer.SharedInformer(list_gpus)
        shared.add_event_handler(informer.ADDED, lambda _: synced.set())
        shared.add_event_handler(informer.MODIFIED, lambda gpu: _ready(gpu) and arrivals.put(time.perf_counter()))
        shared.start()
        synced.wait()
        try:
            return self._arrival_ms(arrivals, 1, count)
        finally:
            shared.stop()

    def writes_a_second(self, writers: int, total: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(writers) as pool:
            list(pool.map(lambda gpu: [self._write(gpu) for _ in range(total // writers)], self._objects[:writers]))
        return total / (time.perf_counter() - started)

    def drained_a_second(self, version: str) -> float:
        started = time.perf_counter()
        with contextlib.closing(self._events_since(version)) as events:
            for _ in range(BACKLOG):
                assert _ready(next(events)["object"])
        return BACKLOG / (time.perf_counter() - started)

    def fan_out_ms(self, count: int) -> float:
        version, arrivals = self.latest_version(), queue.Queue[float]()

        def listen() -> None:
            with contextlib.closing(self._events_since(version)) as events:
                for _ in itertools.islice(events, count):
                    arrivals.put(time.perf_counter())

        with ThreadPoolExecutor(WATCHERS) as pool:
            for _ in range(WATCHERS):
                pool.submit(listen)
            return self._arrival_ms(arrivals, WATCHERS, count)

    def _write(self, gpu: dict[str, Any]) -> None:
        gpu["status"]["conditions"][0].update(message=next_message(), lastTransitionTime=datetime.now(UTC).isoformat())
        gpu.update(self._custom.replace_cluster_custom_object(*KIND, gpu["metadata"]["name"], gpu))

    def _events_since(self, version: str) -> Iterator[Any]:
        return watch.Watch().stream(self._custom.list_cluster_custom_object, *KIND, resource_version=version)

    def _arrival_ms(self, arrivals: queue.Queue[float], listeners: int, count: int) -> float:
        seconds = []
        for _ in range(count):
            started = time.perf_counter()
            self._write(self._objects[0])
            seconds.append(max(arrivals.get(timeout=60) for _ in range(listeners)) - started)
        return median_ms(seconds)
