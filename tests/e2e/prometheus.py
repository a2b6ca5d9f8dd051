"""Runs a real Prometheus on loopback, which scrapes a test's own ports."""

import asyncio
import contextlib
import json
import socket
import subprocess
import urllib.error
import urllib.parse

from tests.e2e.lab import NODE_LAB
from tests.support.helpers import until
from tests.support.metrics import DIRECT


def job(name, targets, *, honor_labels=False):
    """`targets` has the labels that a PodMonitor would add to each target, by its port."""
    static = [{"targets": [f"127.0.0.1:{port}"], "labels": labels} for port, labels in targets.items()]
    return {"job_name": name, "honor_labels": honor_labels, "static_configs": static}


class Prometheus:
    def __init__(self, port):
        self._port = port

    async def get(self, path, **parameters):
        def read():
            url = f"http://127.0.0.1:{self._port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
            try:
                with DIRECT.open(url, timeout=30) as answer:
                    return json.load(answer)["data"]
            except urllib.error.HTTPError as error:
                with error:
                    raise AssertionError(f"{path} {parameters}: {error.read().decode()}") from None

        return await asyncio.to_thread(read)

    async def query(self, expression):
        """Returns the labels and the value of each series."""
        result = (await self.get("query", query=expression))["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    async def values(self, expression):
        return sorted(value for _, value in await self.query(expression))

    async def label_values(self, metric, label):
        """As Grafana fills a menu."""
        return await self.get(f"label/{label}/values", **{"match[]": metric})


@contextlib.asynccontextmanager
async def running_prometheus(folder, jobs, rule_files):
    installed = await asyncio.to_thread(subprocess.check_output, [NODE_LAB, "prometheus"], text=True, timeout=400)
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "scrape_configs": jobs,
        "rule_files": list(map(str, rule_files)),
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    log = folder / "prometheus.log"
    port = _free_port()
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            installed.strip(), f"--web.listen-address=127.0.0.1:{port}", cwd=folder, stdout=output, stderr=output
        )
    try:
        await until(lambda: process.returncode is not None or "ready to receive web requests" in log.read_text())
        assert process.returncode is None, log.read_text()
        yield Prometheus(port)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _free_port():
    """Prometheus does not log the port that it is given for 0."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
