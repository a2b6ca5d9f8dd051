"""Scrapes a metrics port that a test has opened."""

import asyncio
import re
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ON_ANY_PORT = "--metrics-bind-address=127.0.0.1:0"


class Page:
    def __init__(self, text):
        self.text = text
        # Given a counter's type, the parser would add _total to its name. Prometheus does not.
        untyped = re.sub(r"^# .*\n", "", text, flags=re.MULTILINE)
        self.samples = [sample for family in text_string_to_metric_families(untyped) for sample in family.samples]

    def select(self, name, **labels):
        return [each for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def value(self, name, **labels):
        (sample,) = self.select(name, **labels)
        return sample.value

    def dcgm(self, **labels):
        """The values of one device's DCGM_FI_ metrics, by the rest of their names."""
        found = [
            each for each in self.samples if each.name.startswith("DCGM_FI_") and labels.items() <= each.labels.items()
        ]
        values = {each.name.removeprefix("DCGM_FI_"): each.value for each in found}
        assert len(values) == len(found), "more than one device has those labels"
        return values


def last_port(log):
    return int(re.findall(r"probes on port (\d+)", log)[-1])


async def scrape(port):
    def read():
        with DIRECT.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as answer:
            return Page(answer.read().decode())

    return await asyncio.to_thread(read)
