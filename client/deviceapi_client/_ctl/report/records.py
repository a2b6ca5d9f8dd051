"""The parts of Gpus and GpuNodes that the report reads.

They come straight from JSON, since building 16,000 whole objects would take most of the report's time.
"""

from datetime import datetime

import msgspec


class _Part(msgspec.Struct, rename="camel", kw_only=True):
    """A field that JSON leaves out has its zero value."""


class Outage(_Part):
    kind: str
    start: datetime
    end: datetime | None = None
    cause: str = ""
    xid: int = 0
    pod_count: int = 0
    ended_by: str = ""
    driver: str = ""
    times: int = 0
    seconds: int = 0
    of_the_node: bool = False


class Trouble(_Part):
    job: str
    time: datetime


class Record(_Part):
    first_seen: datetime | None = None
    since: datetime | None = None
    outages: list[Outage] = []
    troubles: list[Trouble] = []
    driver_change_time: datetime | None = None
    earlier_driver: str = ""


class Hardware(_Part):
    node_name: str = ""
    index: int = 0
    product_name: str = ""
    serial: str = ""
    driver_version: str = ""


class Condition(_Part):
    type: str
    status: str = ""
    reason: str = ""
    last_transition_time: datetime | None = None


class Fault(_Part):
    reason: str = ""


class Vitals(_Part):
    remap_failed: bool = False
    sram_threshold_exceeded: bool = False
    unrepairable_memory: bool = False


class Summary(_Part):
    lease_namespace: str = ""


class GpuStatus(_Part):
    discovered: bool = False
    hardware: Hardware = msgspec.field(default_factory=Hardware)
    record: Record = msgspec.field(default_factory=Record)
    conditions: list[Condition] = []
    faults: list[Fault] = []
    vitals: Vitals = msgspec.field(default_factory=Vitals)
    summary: Summary = msgspec.field(default_factory=Summary)


class RemovedGpu(_Part):
    uuid: str
    time: datetime
    hardware: Hardware = msgspec.field(default_factory=Hardware)
    record: Record = msgspec.field(default_factory=Record)
    faults: list[Fault] = []
    vitals_at_fault: Vitals = msgspec.field(default_factory=Vitals)


class NodeStatus(_Part):
    removed_gpus: list[RemovedGpu] = []
    conditions: list[Condition] = []
    summary: Summary = msgspec.field(default_factory=Summary)


class Subject(msgspec.Struct, kw_only=True):
    """One GPU on one node."""

    uuid: str
    node: str
    status: GpuStatus
    removed: datetime | None = None
    fitted: datetime | None = None
    """Set if it came to the node later than its siblings, so that no time before it is missing."""


class Fleet(msgspec.Struct, kw_only=True):
    now: datetime
    gpus: list[Subject] = []
    nodes: set[str] = set()
    silent: dict[str, datetime | None] = {}
    """The nodes that do not report, each with the time of its last word if that is known."""
