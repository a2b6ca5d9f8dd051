"""The same work through the official `kubernetes` client, on a custom resource in a real kube-apiserver and etcd."""

import contextlib
import functools
import itertools
import logging
import os
import queue
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kubernetes import client, informer, watch

from benchmarks.common import BACKLOG, SAMPLES, WATCHERS, WRITERS, Figures, median_ms, report, resident_mib, sample_gpu
from deviceapi.manifests import to_manifest

KIND = ("device.nvidia.com", "v1alpha1", "gpus")
_changes = itertools.count()


def programs() -> Path:
    folder = Path(os.environ.get("KUBERNETES_PROGRAMS") or Path(sys.prefix, "kubernetes/bin"))
    if not (folder / "kube-apiserver").exists():
        packages = ["kubernetes-server=1.34", "etcd"]
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder.parent, "-c", "conda-forge", *packages],
            check=True,
            stdout=sys.stderr,
        )
    return folder


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def once_it_works(call: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            call()
            return
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


@contextlib.contextmanager
def cluster() -> Iterator[tuple[Any, list[int]]]:
    etcd, peers, port, token = (
        *(f"http://127.0.0.1:{free_port()}" for _ in range(2)),
        free_port(),
        secrets.token_hex(),
    )
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        certificate = (
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=bench -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt"
        )
        subprocess.run(["openssl", *certificate.split()], cwd=folder, check=True, capture_output=True)
        pids = []
        for command in (
            f"etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peers}",
            f"kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
            f"--secure-port {port} "
            "--endpoint-reconciler-type none --service-cluster-ip-range 127.0.0.0/24 --token-auth-file tokens "
            "--tls-cert-file crt --tls-private-key-file key --service-account-issuer bench "
            "--service-account-key-file key --service-account-signing-key-file key",
        ):
            name, *flags = command.split()
            process = stack.enter_context(
                subprocess.Popen([programs() / name, *flags], cwd=folder, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            pids.append(process.pid)
        configuration = client.Configuration(host=f"https://127.0.0.1:{port}", ssl_ca_cert=str(folder / "crt"))
        configuration.connection_pool_maxsize = WATCHERS + WRITERS
        yield client.ApiClient(configuration, header_name="Authorization", header_value=f"Bearer {token}"), pids


def define_kind(api: Any) -> Any:
    group, version, plural = KIND
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": {"kind": "Gpu", "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    once_it_works(lambda: client.ApiextensionsV1Api(api).create_custom_resource_definition(definition))
    custom = client.CustomObjectsApi(api)
    once_it_works(lambda: custom.list_cluster_custom_object(*KIND))
    return custom


def write(custom: Any, gpu: dict[str, Any]) -> None:
    gpu["status"]["conditions"][2]["message"] = f"check {next(_changes):07d} has passed"
    gpu.update(custom.replace_cluster_custom_object(*KIND, gpu["metadata"]["name"], gpu))


def events_since(custom: Any, version: str) -> Iterator[Any]:
    return watch.Watch().stream(custom.list_cluster_custom_object, *KIND, resource_version=version)


def latest_version(custom: Any) -> str:
    return str(custom.list_cluster_custom_object(*KIND)["metadata"]["resourceVersion"])


def writes_a_second(custom: Any, objects: list[dict[str, Any]], total: int) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(objects)) as pool:
        list(pool.map(lambda gpu: [write(custom, gpu) for _ in range(total // len(objects))], objects))
    return total / (time.perf_counter() - started)


def drained_a_second(custom: Any, version: str) -> float:
    started = time.perf_counter()
    with contextlib.closing(events_since(custom, version)) as events:
        assert len(list(itertools.islice(events, BACKLOG))) == BACKLOG
    return BACKLOG / (time.perf_counter() - started)


def arrival_ms(custom: Any, gpu: dict[str, Any], arrivals: queue.Queue[float], listeners: int, count: int) -> float:
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        write(custom, gpu)
        seconds.append(max(arrivals.get(timeout=60) for _ in range(listeners)) - started)
    return median_ms(seconds)


def to_handler_ms(custom: Any, gpu: dict[str, Any]) -> float:
    @functools.wraps(custom.list_cluster_custom_object)
    def list_gpus(**options: Any) -> Any:
        """SharedInformer reads a list by attribute, and a custom one is a dict."""
        listed = custom.list_cluster_custom_object(*KIND, **options)
        if options.get("watch"):
            return listed
        return SimpleNamespace(
            items=listed["items"], metadata=SimpleNamespace(resource_version=listed["metadata"]["resourceVersion"])
        )

    arrivals, synced, shared = queue.Queue[float](), threading.Event(), informer.SharedInformer(list_gpus)
    shared.add_event_handler(informer.ADDED, lambda _: synced.set())
    shared.add_event_handler(informer.MODIFIED, lambda _: arrivals.put(time.perf_counter()))
    shared.start()
    synced.wait()
    figure = arrival_ms(custom, gpu, arrivals, 1, SAMPLES)
    logging.getLogger("kubernetes.informer").setLevel(logging.CRITICAL)  # It reports its own stop as an error.
    shared.stop()
    return figure


def fan_out_ms(custom: Any, gpu: dict[str, Any]) -> float:
    version, arrivals = latest_version(custom), queue.Queue[float]()

    def listen() -> None:
        for _ in itertools.islice(events_since(custom, version), 40):
            arrivals.put(time.perf_counter())

    for _ in range(WATCHERS):
        threading.Thread(target=listen, daemon=True).start()
    return arrival_ms(custom, gpu, arrivals, WATCHERS, 40)


def measure() -> Figures:
    figures = {}
    for prefix in ("", "full "):
        with cluster() as (api, pids):
            custom = define_kind(api)
            objects = [
                custom.create_cluster_custom_object(*KIND, to_manifest(sample_gpu(n, full=bool(prefix))))
                for n in range(WRITERS)
            ]
            figures.setdefault("resident MiB", sum(map(resident_mib, pids)))
            figures[f"{prefix}to handler ms"] = to_handler_ms(custom, objects[0])
            figures[f"{prefix}writes/s"] = writes_a_second(custom, objects[:1], 1000)
            version = latest_version(custom)
            figures[f"{prefix}concurrent writes/s"] = writes_a_second(custom, objects, BACKLOG)
            figures[f"{prefix}drained/s"] = statistics.median(drained_a_second(custom, version) for _ in range(9))
            figures[f"{prefix}fan-out ms"] = fan_out_ms(custom, objects[0])
    return figures


if __name__ == "__main__":
    report(measure())
