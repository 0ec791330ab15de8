# SPDX-License-Identifier: GPL-2.0-or-later
"""Look for each known storm, and then for one that none of them explains."""

from collections.abc import Iterator, Sequence

from kvmeter.doctor.advice import next_steps
from kvmeter.doctor.evidence.activity import Activity, Tally, add_up, busiest
from kvmeter.doctor.evidence.case import Case
from kvmeter.doctor.findings import Finding, Remark, RuledOut, Unchecked
from kvmeter.doctor.rules import devices, halts, instructions, interrupts, memory, timers
from kvmeter.doctor.rules.storms import (
    FEWEST_WITHOUT_RATE,
    Cause,
    Storm,
    Threshold,
    device_accesses,
    judge,
)
from kvmeter.model import thresholds

CAUSES = (
    *(*timers.CAUSES, *halts.CAUSES, *interrupts.CAUSES),
    *(*memory.CAUSES, *devices.CAUSES, *instructions.CAUSES),
)
_THRESHOLD = Threshold(thresholds.EXITS, share_of_exits=0, by_vcpu=True, spread=True)
_UNUSUAL = Threshold(thresholds.EXITS, share_of_exits=0.5)
# Every busy vCPU makes these, for its timer, its interrupts, its memory and virtio.
_ROUTINE = {
    *("msr_read", "msr_write", "msr_access", "hypercall", "interrupt_window", "tpr_threshold"),
    *("apic_access", "apic_write", "apic_eoi"),
    *("tdp_fault", "tdp_misconfig", "tdp_fault_or_misconfig"),
}
# The time of these includes sleeping, or other threads' turns on the CPU.
_WAITING = {"hlt", "mwait", "pause", "external_interrupt", "preemption_timer"}
# The table that says more about each reason.
_TABLES = {
    "io": "port",
    **dict.fromkeys(("tdp_misconfig", "tdp_fault", "tdp_fault_or_misconfig"), "mmio"),
    **dict.fromkeys(("msr_read", "msr_write", "msr_access"), "msr"),
}
_TOP = 3


def _shares(tallies: Sequence[tuple[str, Tally]], exits: int) -> str:
    return ", ".join(f"{name} ({min(tally.count / exits, 1):.0%})" for name, tally in tallies)


def _explain(storm: Storm) -> Finding:
    worst = storm.parts[0]
    exits = worst.exits or 1
    top = busiest(worst.reasons, _TOP)
    named = [(f"exit_{reason}", tally) for reason, tally in top if 100 * tally.count >= exits]
    accesses = device_accesses(worst)
    kinds = [_TABLES[reason] for reason, t in top if reason in _TABLES and 5 * t.count >= exits]
    evidence = []
    if 2 * (worst.unclassified or 0) > exits:
        evidence.append(
            f"The reason is not known for {(worst.unclassified or 0) / exits:.0%} of them."
        )
        kinds.insert(0, "reason")
    if named:
        whose = "" if worst.vcpu is None else f" on vCPU {worst.vcpu}"
        evidence.append(f"The top reasons that are known{whose}: {_shares(named, exits)}.")
    if accesses and 5 * accesses.count >= exits:
        evidence.append(
            f"{accesses.count:,} were accesses to a device's memory, not memory faults."
        )
        kinds.append("mmio")
    kinds = list(dict.fromkeys(kinds))
    for kind in kinds:
        if places := worst.places.get(kind):
            evidence.append(
                f"The busiest places by {kind}: {_shares(busiest(places, _TOP), exits)}."
            )
    unseen = [kind for kind in kinds if worst.places.get(kind) is None]
    advice = [next_steps.exits_by(storm.case, *unseen)] if unseen else []
    return storm.finding(
        "The guest spends much of its time on exits, and no rule explains them",
        "unexplained exits",
        [*advice, next_steps.GUEST_CODE],
        evidence=evidence,
        reasons=[reason for reason, _ in top if reason not in _WAITING],
    )


def _judge_the_rest(
    activity: Activity, case: Case, storms: Sequence[Storm]
) -> Storm | RuledOut | Unchecked:
    explained = sum(storm.tally.count * storm.cause.exits_each for storm in storms)
    left = max(0, 1 - explained / activity.exits) if activity.exits else 1
    passed_over = _WAITING.union(*(storm.cause.reasons for storm in storms))

    def unexplained(part: Activity, _: Case) -> Tally | None:
        times = [t.ns for name, t in part.reasons.items() if name not in passed_over and t.ns]
        return None if part.exits is None else Tally(round(part.exits * left), sum(times) or None)

    def unusual(whole: Activity, _: Case) -> Tally:
        return add_up(t for name, t in whole.reasons.items() if name not in passed_over | _ROUTINE)

    verdict = judge(Cause("exit-storm", _THRESHOLD, unexplained, _explain), activity, case)
    if isinstance(verdict, RuledOut) and activity.seconds and not activity.parts:
        # A sum over many vCPUs dilutes the storm of one, but its reason still stands out.
        return judge(Cause("exit-storm", _UNUSUAL, unusual, _explain), activity, case)
    return verdict


def _check_activity(activity: Activity, case: Case) -> Iterator[Remark]:
    verdicts = [judge(cause, activity, case) for cause in CAUSES]
    storms = [verdict for verdict in verdicts if isinstance(verdict, Storm)]
    verdicts.append(_judge_the_rest(activity, case, storms))
    for verdict in verdicts:
        yield verdict.cause.explain(verdict) if isinstance(verdict, Storm) else verdict
    exits = activity.exits or 0
    undecided = isinstance(verdicts[-1], Unchecked) and not (storms or activity.since_boot)
    if undecided and exits >= max(FEWEST_WITHOUT_RATE, thresholds.EXITS):
        yield (
            f"{activity.origin} has {exits:,} exits. That is a storm if one "
            f"vCPU made them in under {exits / thresholds.EXITS:,.0f} s. {next_steps.DURATION}"
        )
    if storms and any(host.virtual and not host.emulated for host in case.hosts):
        yield (
            "The host is itself a guest, so two hypervisors handle each exit (nested "
            "virtualization). That often makes an exit ten times as dear."
        )


def check(case: Case) -> Iterator[Remark]:
    if case.config and case.config.uses_kvm is False:
        watched = [activity for activity in case.activities if activity.exits]
    elif not (watched := [activity for activity in case.activities if not activity.is_log]):
        for name in (*(cause.id for cause in CAUSES), "exit-storm"):
            yield Unchecked(name, "No exits were looked at. Add --exits, or name a running VM.")
    for activity in watched:
        yield from _check_activity(activity, case)
