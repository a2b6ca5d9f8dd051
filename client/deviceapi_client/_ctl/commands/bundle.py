"""`bundle`, which writes the evidence about one GPU for its vendor."""

import io
import json
import re
import sys
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from deviceapi.errors import Invalid, NotFound, Unavailable
from deviceapi.internal import burn_ins
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE
from deviceapi.internal.runtime.text import printable
from deviceapi.internal.vocabulary import DEGRADED, SERVER_WRITER
from deviceapi.manifests import to_manifest
from deviceapi.v1alpha1 import Event, Gpu, GpuSpec, GpuStatus
from deviceapi_client._ctl.arguments import complete_gpus
from deviceapi_client._ctl.command import command
from deviceapi_client._ctl.session import Session

Document = dict[str, Any]

# Only these are copied, so that a new field stays out until someone decides otherwise.
_STATUS_FIELDS = (
    "hardware",
    "faults",
    "xids",
    "vitals",
    "vitalsAtFault",
    "checks",
    "burnIns",
    "record",
    "lastResetTime",
)
_EVENT_FIELDS = ("time", "firstTime", "count", "severity", "xid", "ready")
# The server and the tests write these about the hardware alone. Any other message may name a pod or a person.
_ABOUT_THE_HARDWARE = re.compile(
    "Recovered|Cleared|Reset|Rebooted|Removed|Replaced|DriverChanged|BurnIn(Passed|Failed)"
)
_PROCESS_NAME = re.compile(r"\bname=.*?(?=, |$)")
_LEFT_OUT = "(left out)"
_TENANTS_KEYS = ("pods", "troubles", "writer")


@click.command()
@click.argument("name", metavar="GPU", shell_complete=complete_gpus)
@click.option(
    "-o", "--output", metavar="FILE", help="Where to write it, or - for standard output. [default: SERIAL.tar.gz]"
)
@click.option("--with-names", is_flag=True, help="Keep the names of pods, processes and people, and every message.")
@command
async def bundle(session: Session, name: str, output: str | None, with_names: bool) -> None:
    """Write one archive of a GPU's facts, faults, tests and history. For a removed GPU, give its UUID or serial."""
    if output == "-" and sys.stdout.isatty():
        raise click.UsageError("an archive is no text; redirect it to a file")
    gpu, is_present = await _find(session, name)
    events = await session.gpus.events(gpu.spec.uuid)
    status = {key: value for key, value in to_manifest(gpu).get("status", {}).items() if key in _STATUS_FIELDS}
    if is_present:
        status["readings"] = await _readings(session, gpu)
    history = [to_manifest(event) if with_names else _without_names(event) for event in events]
    if not with_names:
        known = {event.get("reason") for event in history} | {fault.reason for fault in gpu.status.faults}
        for outage in status.get("record", {}).get("outages", ()):
            outage["cause"] = outage["cause"] if outage.get("xid") or outage.get("cause") in known else _LEFT_OUT
    documents = {"gpu.json": {"uuid": gpu.spec.uuid, **status}, "events.json": history}
    texts = {file: json.dumps(each if with_names else _scrubbed(each), indent=2) for file, each in documents.items()}
    lines = [printable(line) for line in _summary(gpu, events, is_present=is_present)]
    texts["README.txt"] = "\n".join(lines if with_names else map(_scrubbed, lines))
    stem = re.sub(r"[^A-Za-z0-9-]", "_", gpu.status.hardware.serial or gpu.spec.uuid)
    _write(output or f"{stem}.tar.gz", _archive(stem, texts, int(session.clientset.clock.now().timestamp())))


async def _find(session: Session, name: str) -> tuple[Gpu, bool]:
    """Returns the GPU, or what is kept of it, and whether the node still has it."""
    for gpu in await session.select(Gpu):
        if gpu.status.discovered and name == gpu.status.hardware.serial:
            return gpu, True
    for gone in reversed((await session.gpu_node()).status.removed_gpus):
        if name in (gone.uuid, gone.hardware.serial) and not await session.select(
            Gpu, fields=f"metadata.name={gone.uuid}"
        ):
            kept = {
                name: getattr(gone, name) for name in ("hardware", "record", "faults", "vitals_at_fault", "burn_ins")
            }
            return Gpu(spec=GpuSpec(uuid=gone.uuid), status=GpuStatus(**kept)), False
    gpu = await session.find_gpu(name)
    if not gpu.status.discovered:
        raise NotFound(f"{gpu.key} is plain data, and no GPU of this node")
    return gpu, True


async def _readings(session: Session, gpu: Gpu) -> Document:
    try:
        return (await session.gpus.readings(gpu.key)).to_dict()
    except Unavailable as error:
        return {"error": str(error)}


def _summary(gpu: Gpu, events: Sequence[Event], *, is_present: bool) -> Iterator[str]:
    status, hardware = gpu.status, gpu.status.hardware
    facts = {
        "Product": hardware.product_name,
        "Serial": hardware.serial,
        "Part number": hardware.part_number,
        "UUID": gpu.spec.uuid,
        "PCI address": hardware.pci_address + ("" if is_present else ", until it was removed"),
        "VBIOS": hardware.vbios_version,
        "GSP firmware": hardware.gsp_firmware_version,
        "InfoROM": hardware.inforom_version,
        "Driver": hardware.driver_version,
        "Hardware faults": str(status.record.faults),
        "Failed tests": str(status.record.failed_tests),
    }
    yield from (f"{title + ':':17}{value or 'unknown'}" for title, value in facts.items())
    yield from ("", "Faults and Xids, oldest first:")
    for event in events:
        if event.writer == SERVER_WRITER and (event.xid or event.severity == "Critical"):
            yield f"  {event.first_time:%Y-%m-%dT%H:%M:%SZ}  x{event.count}  {event.message}"
    yield from ("", "Its last tests:" if status.burn_ins else "Its last tests: none")
    yield from (
        f"  {each.end_time:%Y-%m-%dT%H:%M:%SZ}  {each.verdict}: {burn_ins.describe(each)}" for each in status.burn_ins
    )
    yield from ("", "gpu.json has its vitals at its last fault, and its outages. events.json has its history.")
    yield from ("NVIDIA also asks for the output of nvidia-bug-report.sh, from before any reset.", "")


def _without_names(event: Event) -> Document:
    is_a_finding = event.writer == SERVER_WRITER and (
        event.xid or event.severity == "Critical" or event.condition == DEGRADED
    )
    is_ours = event.writer in (SERVER_WRITER, EVENT_SOURCE) and not event.condition
    keeps_message = is_a_finding or (is_ours and _ABOUT_THE_HARDWARE.fullmatch(event.reason))
    texts = ("reason", "message") if keeps_message else ("reason",) if is_ours else ()
    fields = (*_EVENT_FIELDS, *texts)
    return {key: value for key, value in to_manifest(event).items() if key in fields}


def _scrubbed(value: Any) -> Any:
    """The kernel's line about an Xid names the process."""
    if isinstance(value, dict):
        return {key: _scrubbed(each) for key, each in value.items() if key not in _TENANTS_KEYS}
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    return _PROCESS_NAME.sub(f"name={_LEFT_OUT}", value) if isinstance(value, str) else value


def _archive(folder: str, texts: dict[str, str], time: int) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in texts.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size, member.mtime = len(text.encode()), time
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def _write(path: str, data: bytes) -> None:
    """An earlier bundle may have evidence that is gone now, so none is overwritten."""
    if path == "-":
        click.echo(data, nl=False)
        return
    try:
        with Path(path).open("xb") as file:
            file.write(data)
    except OSError as error:
        raise Invalid(f"cannot write {path}: {error.strerror}; name another file with -o, or give -o -") from None
    click.echo(printable(f"Wrote {path}"))
