"""Judges a GPU's bandwidths against its like siblings' and its own best. There is no table of right values."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from deviceapi.conditions import is_condition_true
from deviceapi.internal.burn_ins import Verdict, last_with
from deviceapi.internal.vocabulary import LINKS_ACCEPTED
from deviceapi.v1alpha1 import BurnIn, BurnInRate, Gpu
from deviceapi_agent._burn_in.built_in.bandwidth import TO_PEER, WITHIN

SLOW_SHARE = 0.75
"""DCGM's limits and nvidia-resiliency-ext's are this share of a good rate too."""


def nvlinks_between(gpu: Gpu, peer: Gpu) -> int:
    direct = sum(link.nvlinks for link in gpu.status.hardware.links if link.peer_uuid == peer.spec.uuid)
    return direct + min(gpu.status.hardware.nvswitch_links, peer.status.hardware.nvswitch_links)


def add_links_and_bests(rates: Sequence[BurnInRate], running: BurnIn, gpu: Gpu, peer: Gpu | None) -> None:
    """Completes a test's rates, before they are recorded."""
    earlier = [rate for each in _passes_like(running, gpu) for rate in each.rates]
    for rate in rates:
        rate.link = _link_of(rate.name, gpu, peer)
        bests = (each.best_bytes_per_second for each in earlier if (each.name, each.link) == (rate.name, rate.link))
        rate.best_bytes_per_second = max([rate.bytes_per_second, *bests])


class Slowness(NamedTuple):
    """Describes the rates that were slow in a GPU's last pass."""

    once: Sequence[str] = ()
    twice: Sequence[str] = ()
    """Those that were slow in the pass before it too."""


def slowness_of(gpu: Gpu, gpus: Sequence[Gpu]) -> Slowness:
    last = last_with(gpu.status, Verdict.PASSED)
    if last is None:
        return Slowness()
    siblings = [] if is_condition_true(gpu, LINKS_ACCEPTED) else [each for each in gpus if _is_like(each, gpu)]
    theirs = [last_with(sibling.status, Verdict.PASSED) for sibling in siblings]
    others = [rate for each in theirs if each and each.test == last.test for rate in each.rates]
    slow = {rate.name: why for rate in last.rates if (why := _why_slow(rate, others))}
    before = {rate.name for each in _passes_like(last, gpu)[:-1] for rate in each.rates if _why_slow(rate, others)}
    return Slowness(
        once=[why for name, why in slow.items() if name not in before],
        twice=[why for name, why in slow.items() if name in before],
    )


def _why_slow(rate: BurnInRate, others: Sequence[BurnInRate]) -> str:
    like = [each.bytes_per_second for each in others if (each.name, each.link) == (rate.name, rate.link)]
    references = {"its siblings'": statistics.median(like or [0.0]), "its own best of": rate.best_bytes_per_second}
    for whose, reference in references.items():
        if rate.bytes_per_second < SLOW_SHARE * reference:
            return f"{rate.name} is {rate.bytes_per_second / 1e9:.1f} GB/s, against {whose} {reference / 1e9:.1f}"
    return ""


def _passes_like(burn_in: BurnIn, gpu: Gpu) -> list[BurnIn]:
    """Another test, driver or slot may rightly give other rates."""

    def setting(each: BurnIn) -> object:
        return each.test, each.driver_version, each.pci_address

    return [
        each for each in gpu.status.burn_ins if each.verdict == Verdict.PASSED and setting(each) == setting(burn_in)
    ]


def _is_like(other: Gpu, gpu: Gpu) -> bool:
    return other.spec.uuid != gpu.spec.uuid and other.status.hardware.product_name == gpu.status.hardware.product_name


def _link_of(name: str, gpu: Gpu, peer: Gpu | None) -> str:
    if name == WITHIN:
        return ""
    if name == TO_PEER and peer:
        if nvlinks := nvlinks_between(gpu, peer):
            return "NVSwitch" if gpu.status.hardware.nvswitch_links else f"NV{nvlinks}"
        return next((link.pcie for link in gpu.status.hardware.links if link.peer_uuid == peer.spec.uuid), "")
    return f"x{gpu.status.vitals.max_pcie_width or 0}"
