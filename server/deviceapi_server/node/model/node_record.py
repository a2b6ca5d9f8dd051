"""What the server knows of the hardware that belongs to no one GPU, such as the NVSwitches."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from deviceapi.health import Severity
from deviceapi.internal.vocabulary import FATAL_SXID
from deviceapi.wire.device_v1alpha1 import GPU_NODE_KIND, Fault, GpuNode, GpuNodeStatus, RemovedGpu, SxidRecord
from deviceapi_server.node.health import signals
from deviceapi_server.node.health.faults import Faults, key_of
from deviceapi_server.node.health.signals import Detection, Evidence
from deviceapi_server.node.health.sxids import PROCESSOR_FAILURES
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Statistic

MAX_SXID_RECORDS = 128
_KEPT_REMOVED_GPUS = 8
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
    removed_gpus: tuple[RemovedGpu, ...]

    @classmethod
    def from_stored(cls, stored: GpuNodeStatus, boot_id: str) -> "NodeRecord":
        sxids = {(sxid.pci_address, sxid.code): sxid for sxid in stored.sxids if stored.boot_id == boot_id}
        record = cls(
            boot_id=boot_id, faults=Faults.stored(stored.faults), sxids=sxids, removed_gpus=tuple(stored.removed_gpus)
        )
        return record.after_evidence(Evidence.REBOOT, about=lambda fault: fault.boot_id != boot_id)

    @property
    def undecided_faults(self) -> list[Fault]:
        """Those that may yet turn out to be one GPU's."""
        return [fault for fault in self.faults if fault.spares_running_pods]

    def after_detections(self, found: Iterable[Detection], now: datetime) -> "NodeRecord":
        """Begins the faults that a table of signals has found."""
        faults = self.faults
        for detection in found:
            if detection.severity is Severity.FAULT:
                fault = detection.as_fault(self.boot_id, now)
                fault.of_the_node = True
                kind = fault.reason, fault.spares_running_pods
                alike = [each for each in faults if (each.reason, each.spares_running_pods) == kind]
                # Past the limit a known one is reported again, which takes out any GPU that it was cleared from.
                faults = faults.with_report(fault if len(alike) < MAX_FAULTS_PER_REASON else alike[-1])
        return replace(self, faults=faults)

    def with_switch_fault(self, pci_address: str, code: int, time: datetime, *, is_undecided: bool) -> "NodeRecord":
        found = signals.detect(signals.ON_SXID, SxidRecord(pci_address=pci_address, code=code, fatal=True))
        found = [each._replace(symptom=each.symptom._replace(spares_running_pods=is_undecided)) for each in found]
        return self.after_detections(found, time)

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

    def after_sxid(self, pci_address: str, code: int, line: str, now: datetime, *, is_fatal: bool) -> "NodeRecord":
        """Counts an SXid."""
        sxids = dict(self.sxids)
        earlier = sxids.pop((pci_address, code), SxidRecord())
        sxid = SxidRecord(
            pci_address=pci_address, code=code, fatal=earlier.fatal or is_fatal, count=earlier.count + 1, line=line
        )
        sxid.time.FromDatetime(now)
        sxids[pci_address, code] = sxid
        if len(sxids) > MAX_SXID_RECORDS:  # The oldest record goes, and a fatal one only if all are.
            del sxids[min(sxids, key=lambda key: sxids[key].fatal)]
        return replace(self, sxids=sxids)

    def with_removed(self, gpu: RemovedGpu) -> "NodeRecord":
        return replace(self, removed_gpus=(*self.removed_gpus, gpu)[-_KEPT_REMOVED_GPUS:])

    def without_removed(self, uuid: str) -> "NodeRecord":
        return replace(self, removed_gpus=tuple(gpu for gpu in self.removed_gpus if gpu.uuid != uuid))

    def status(self) -> GpuNodeStatus:
        """Returns its part of the GpuNode's status."""
        return GpuNodeStatus(
            boot_id=self.boot_id, faults=self.faults, sxids=self.sxids.values(), removed_gpus=self.removed_gpus
        )

    def problems(self) -> dict[str, str]:
        fatal = [fault.message for fault in self.faults if fault.reason == FATAL_SXID]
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
