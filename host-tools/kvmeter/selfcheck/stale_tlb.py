# SPDX-License-Identifier: GPL-2.0-or-later
"""A trapped invalidation must really take a translation out of the TLB."""

import re

from kvmeter.counters.counting import count
from kvmeter.selfcheck.outcome import Outcome, Rig, Verdict
from kvmeter.vm.spec import GuestSpec


def judge(name: str, console: str) -> Outcome:
    """From what guest-tests/bare/tlb.c has printed."""
    if failures := re.findall(r"^FAIL: (.*)", console, re.M):
        return Outcome(name, Verdict.FAIL, "; ".join(failures), console)
    if skips := re.findall(r"^SKIP: (.*)", console, re.M):
        return Outcome(name, Verdict.SKIP, skips[0], console)
    control = re.search(r"control stale=(\d+) of (\d+)", console)
    if not control or "SUMMARY" not in console:
        return Outcome(name, Verdict.FAIL, "the guest did not finish", console)
    if control[1] == "0":
        detail = "no stale read, but none without invalidation either"
        return Outcome(name, Verdict.BLIND, detail, console)
    detail = f"no stale read, against {control[1]} of {control[2]} without invalidation"
    return Outcome(name, Verdict.PASS, detail, console)


def check_tlb(rig: Rig, name: str, traps: tuple[str, ...]) -> Outcome:
    spec = GuestSpec(rig.bare_guests / "tlb.flat", traps=traps)
    return judge(name, count(rig.host, spec, seconds=rig.seconds).console)
