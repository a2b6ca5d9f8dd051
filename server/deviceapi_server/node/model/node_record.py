"""What the server knows of the hardware that belongs to no one GPU, such as the NVSwitches."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from deviceapi.health import Severity, gravest_action, node_findings
from deviceapi.wire.device_v1alpha1 import GPU_NODE_KIND, Fault, GpuNode, GpuNodeStatus, SxidRecord
from deviceapi_server.node.health import signals
from deviceapi_server.node.health.faults import Faults, key_of
from deviceapi_server.node.health.signals import Detection, Evidence
from deviceapi_server.node.health.sxids import PROCESSOR_FAILURES
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Statistic

MAX_SXID_RECORDS = 128
# One failure of a switch can log a fatal error for each of its links. The first few say enough.
MAX_FAULTS_PER_REASON = 8


@dataclass(frozen=True, kw_only=True)
class NodeRecord:
    """The node's counterpart of a `GpuRecord`. It is immutable: the inventory replaces it.

    The inventory copies each of its faults to every GPU. So all that acts on a GPU's faults acts on the node's too.
    """

    boot_id: str
    faults: Faults
    sxids: Mapping[tuple[str, int], SxidRecord]
    """By the switch's PCI address and the code, with the most recent last."""

    @classmethod
    def from_stored(cls, stored: GpuNodeStatus, boot_id: str) -> "NodeRecord":
        sxids = {(sxid.pci_address, sxid.code): sxid for sxid in stored.sxids if stored.boot_id == boot_id}
        record = cls(boot_id=boot_id, faults=Faults.stored(stored.faults), sxids=sxids)
        return record.after_evidence(Evidence.REBOOT, about=lambda fault: fault.boot_id != boot_id)

    def after_detections(self, found: Iterable[Detection], now: datetime) -> "NodeRecord":
        """Begins the faults that a table of signals has found."""
        faults = self.faults
        for detection in found:
            has_room = sum(fault.reason == detection.reason for fault in faults) < MAX_FAULTS_PER_REASON
            if detection.severity is Severity.FAULT and has_room:
                fault = detection.as_fault(self.boot_id, now)
                fault.of_the_node = True
                faults = faults.with_report(fault)
        return replace(self, faults=faults)

    def after_evidence(self, evidence: Evidence, about: Callable[[Fault], bool]) -> "NodeRecord":
        """Ends those of the faults that the evidence is about which it ends, according to their signals."""

        def is_over(fault: Fault) -> bool:
            return about(fault) and bool(evidence & signals.ending_of(fault))

        return replace(self, faults=self.faults.without(self.faults.last_report, is_over))

    def without_cleared(self, gpus: Collection[Faults]) -> "NodeRecord":
        """Ends each fault whose copy has been cleared from every GPU."""
        copied = {key_of(fault) for faults in gpus for fault in faults if fault.of_the_node}
        return replace(
            self, faults=self.faults.without(self.faults.last_report, lambda fault: key_of(fault) not in copied)
        )

    def after_sxid(
        self, pci_address: str, code: int, line: str, now: datetime, *, is_fatal: bool, is_a_gpus: bool
    ) -> "NodeRecord":
        """Counts an SXid. A fatal one is a fault of the node, unless it belongs to a GPU."""
        sxids = dict(self.sxids)
        earlier = sxids.pop((pci_address, code), SxidRecord())
        sxid = SxidRecord(
            pci_address=pci_address, code=code, fatal=earlier.fatal or is_fatal, count=earlier.count + 1, line=line
        )
        sxid.time.FromDatetime(now)
        sxids[pci_address, code] = sxid
        if len(sxids) > MAX_SXID_RECORDS:  # The oldest record goes, and a fatal one only if all are.
            del sxids[min(sxids, key=lambda key: sxids[key].fatal)]
        found = signals.detect(signals.ON_SXID, sxid) if is_fatal and not is_a_gpus else []
        return replace(self, sxids=sxids).after_detections(found, now)

    def status(self) -> GpuNodeStatus:
        """Returns its part of the GpuNode's status."""
        status = GpuNodeStatus(boot_id=self.boot_id, faults=self.faults, sxids=self.sxids.values())
        status.recommended_action = gravest_action(node_findings(status))
        return status

    def problems(self) -> dict[str, str]:
        fatal = [fault.message for fault in self.faults if fault.reason == signals.FATAL_SXID]
        problems = {"nvswitch": f"fatal errors: {', '.join(fatal)}; drain the node and reboot it"} if fatal else {}
        if halted := sorted({address for address, code in self.sxids if code in PROCESSOR_FAILURES}):
            problems["nvswitch-firmware"] = f"the service processor of {', '.join(halted)} has failed; plan a reboot"
        return problems

    def statistics(self) -> Iterator[Statistic]:
        counts: dict[tuple[str, ...], float] = {
            (sxid.pci_address, str(sxid.code), str(sxid.fatal).lower()): sxid.count for sxid in self.sxids.values()
        }
        yield Statistic("nvswitch_sxids", "SXids since boot", ("pci_address", "sxid", "fatal"), counts, is_counter=True)


def stored_node_status(store: Store) -> GpuNodeStatus:
    """Returns the GpuNode's last stored status, under whichever name the node had."""
    table = store.tables[GPU_NODE_KIND]
    return GpuNode.FromString(next(reversed(table.objects.values()), b"")).status
