"""Prints the page of `device-ctl report -o html` for a made-up fleet. docs/contributing.md turns it into a picture."""

import random
from datetime import UTC, datetime, timedelta

from deviceapi_client._ctl.report import records
from deviceapi_client._ctl.report.figures import report_on
from deviceapi_client._ctl.report.page import as_html

NOW = datetime(2026, 11, 30, 12, tzinfo=UTC)
chance = random.Random(1)


def outage() -> records.Outage:
    start = NOW - timedelta(days=chance.uniform(0, 30))
    end = start + timedelta(hours=chance.expovariate(1 / 30))
    ended = end if end < NOW else None
    if chance.random() < 0.2:
        return records.Outage(kind="Planned", cause="Cordoned", start=start, end=ended)
    mender = "Repair" if end - start < timedelta(days=1) else "Person"
    xid = chance.choice([48, 48, 79, 119])
    return records.Outage(kind="Fault", cause="XidError", xid=xid, start=start, end=ended, pod_count=1, ended_by=mender)


def gpu(node: int, index: int) -> records.Subject:
    outages = [outage()] if chance.random() < 0.12 else []
    is_out = any(each.end is None for each in outages)
    status = records.GpuStatus(
        discovered=True,
        conditions=[records.Condition(type="Ready", status="False" if is_out else "True")],
        hardware=records.Hardware(index=index, product_name="NVIDIA H100 80GB HBM3", serial=f"1650000{node:04}{index}"),
        record=records.Record(since=NOW - timedelta(days=60), outages=outages),
    )
    return records.Subject(uuid=f"GPU-{node}-{index}", node=f"node-{node:02}", status=status)


gpus = [gpu(node, index) for node in range(1, 22) for index in range(8)]
fleet = records.Fleet(now=NOW, gpus=gpus, nodes={each.node for each in gpus})
print(as_html(report_on(fleet, timedelta(days=30))))
