# SPDX-License-Identifier: GPL-2.0-or-later
"""When many exits are too many, and how to say what they cost."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from kvmeter.counters.code import Code, by_function
from kvmeter.counters.render.code import with_callers
from kvmeter.doctor.advice import next_steps
from kvmeter.doctor.advice.change import Change
from kvmeter.doctor.evidence.activity import Activity, Tally, add_up
from kvmeter.doctor.evidence.case import Case
from kvmeter.doctor.findings import NO_PRICE, Finding, Price, RuledOut, Unchecked, sentences
from kvmeter.model import thresholds

# With a rate, enough to rule out a burst. Without one, more than a quiet VM makes in a minute.
FEWEST_WITH_RATE = 500
FEWEST_WITHOUT_RATE = 5_000
_ASSUMED_VCPUS = 2
# A lab on this machine's clock takes at least so many times as long over an exit as hardware.
_LAB_SLOWDOWN = 10
_MOST_CULPRITS = 3
_LEAST_SHARE = 0.05

Measure = Callable[[Activity, Case], Tally | None]


@dataclass(frozen=True)
class Threshold:
    per_second: int
    share_of_exits: float
    # The share that makes a storm where no rate is known. None if a healthy VM can reach any.
    share_alone: float | None = None
    # For totals since boot: more than booting makes. None if totals cannot tell.
    since_boot: int | None = None
    # Each vCPU is judged apart, where the evidence keeps them apart.
    by_vcpu: bool = False
    # Every vCPU makes such exits, so a sum over several is divided by their number.
    spread: bool = False
    # False where an exit's time includes sleeping, or other threads' turns on the CPU.
    timed: bool = True


def known_vcpus(activity: Activity, case: Case) -> int | None:
    return activity.vcpus or (case.config.vcpus if case.config else None)


def vcpus_of(activity: Activity, case: Case) -> int:
    """It takes at least as many as it would to fit the exits' times into the period."""
    least = math.ceil(activity.handled_seconds / activity.seconds) if activity.seconds else 0
    return known_vcpus(activity, case) or max(least, _ASSUMED_VCPUS)


def _is_storm(limit: Threshold, tally: Tally, activity: Activity, case: Case) -> bool | None:
    """None if the evidence cannot tell."""
    count = tally.count
    if count < min(FEWEST_WITH_RATE, limit.per_second):
        return False
    # Without the number of exits, a table by address is its own measure.
    tables = (activity.ports, activity.addresses)
    exits = activity.exits or sum(t.count for table in tables for t in (table or {}).values())
    share = count / exits if exits else 1
    dominates = count >= FEWEST_WITHOUT_RATE and bool(exits) and share >= (limit.share_alone or 2)
    if seconds := activity.seconds:
        vcpus = vcpus_of(activity, case)
        # A vCPU makes no exits while it waits for a host CPU.
        waited = (activity.waited_ns or 0) / 1e9 / vcpus
        sharing = vcpus if limit.spread else 1
        rate = count / max(seconds - waited, seconds / 10) / sharing
        if activity.host.emulated and share >= (limit.share_alone or 0):
            rate *= _LAB_SLOWDOWN
        handling = (
            ((tally.ns or 0) / 1e9 - waited * vcpus) / sharing / seconds if limit.timed else 0
        )
        return (
            (share >= limit.share_of_exits and rate >= limit.per_second)
            or handling >= thresholds.EXIT_TIME
            or (bool(activity.host.emulated) and dominates)
        )
    if activity.since_boot:
        enough = limit.since_boot and count >= limit.since_boot
        return True if enough and share >= limit.share_of_exits else None
    if share < limit.share_of_exits:
        return False
    if limit.spread and count < limit.per_second * activity.handled_seconds:
        return False
    # An idle guest makes such exits too, and only the length of its halts would show it.
    if limit.spread and activity.halts and activity.halts.ns is None:
        return None
    return True if dominates else None


def how_many(count: int, what: str, activity: Activity) -> str:
    text = f"{activity.origin}: {count:,} {what}"
    if activity.seconds:
        second = "an emulated second" if activity.host.emulated else "a second"
        text += f", {count / activity.seconds:,.0f} {second}"
    elif activity.since_boot:
        text += " since the VM started"
    if activity.exits and count <= activity.exits:
        text += f", {count / activity.exits:.0%} of all exits"
    return f"{text}."


def host_time(tally: Tally, activity: Activity, assumed_us: int) -> str:
    """What these exits cost, for a tool that timed them on hardware or else by assumption."""
    if activity.host.emulated:
        return f"Roughly {assumed_us} us an exit on hardware, by assumption: a lab cannot time it."
    timed = tally.ns is not None
    seconds = tally.ns / 1e9 if tally.ns is not None else tally.count * assumed_us / 1e6
    basis = "the time that they took" if timed else f"at an assumed {assumed_us} us an exit"
    if activity.seconds:
        return f"Up to {seconds / activity.seconds:.1%} of a CPU, {basis}."
    return f"Up to {seconds:,.2f} s of CPU time over the period that was watched, {basis}."


@dataclass(frozen=True)
class Cause:
    """One kind of storm."""

    id: str
    threshold: Threshold
    # Its events, or None if the evidence does not show them.
    measure: Measure
    explain: Callable[["Storm"], Finding]
    # The exit reasons that it accounts for, and the exits that come with each of its events.
    reasons: tuple[str, ...] = ()
    exits_each: int = 1
    # The exits among which its events would be, and the table that would show them.
    among: Measure | None = None
    table: str = "reason"
    needs_config: bool = False
    # What an exit is taken to cost if it was not timed on hardware.
    assumed_us: int = 2


@dataclass(frozen=True)
class Storm:
    cause: Cause
    case: Case
    activity: Activity
    # The vCPUs that have the storm, the worst first. It is the whole activity if there are none.
    parts: tuple[Activity, ...]
    tally: Tally

    def _assumption(self) -> str | None:
        activity, limit = self.activity, self.cause.threshold
        if not activity.seconds and not activity.since_boot:
            longest = self.tally.count / limit.per_second
            return f"The tool watched for less than {longest:,.0f} s; --duration would tell."
        if activity.seconds and limit.spread and not known_vcpus(activity, self.case):
            vcpus = vcpus_of(activity, self.case)
            return f"These exits come from few vCPUs. {vcpus} were assumed; --config would tell."
        return None

    def _culprits(self, reasons: Collection[str]) -> Iterator[str]:
        code, reasons = self.case.code or Code(()), reasons or self.cause.reasons
        rows = [row for row in by_function(code.rows) if row.reason in reasons]
        total = sum(row.count for row in rows)
        if culprits := [
            f"{with_callers(row)} ({row.reason}, {row.count / total:.0%})"
            for row in rows[:_MOST_CULPRITS]
            if row.count >= _LEAST_SHARE * total
        ]:
            yield f"The guest's code that makes these exits: {', '.join(culprits)}."

    def finding(
        self,
        title: str,
        what: str,
        advice: Iterable[str],
        *,
        evidence: Iterable[str] = (),
        change: Change | None = None,
        price: Price = NO_PRICE,
        condition: str | None = None,
        gain: str | None = None,
        reasons: Collection[str] = (),
    ) -> Finding:
        """`reasons` are those whose guest code is to blame, if they are not the cause's own."""
        activity, tally, assumed_us = self.activity, self.tally, self.cause.assumed_us
        if not self.cause.threshold.timed:
            tally = Tally(tally.count)
        is_timed = tally.ns is not None and not activity.host.emulated
        ns = (tally.ns or 0) if is_timed else tally.count * assumed_us * 1e3
        # Without a duration, take the longest at which it would still be a storm.
        seconds = activity.seconds or tally.count / self.cause.threshold.per_second
        return Finding(
            self.cause.id,
            title,
            (how_many(tally.count, what, activity), *evidence, *self._culprits(reasons)),
            gain or host_time(tally, activity, assumed_us),
            tuple(advice),
            change or Change(),
            price,
            sentences(condition, self._assumption()),
            cost=ns / 1e9 / seconds,
        )


def _missing(cause: Cause, activity: Activity, case: Case, was_seen: bool) -> Unchecked:
    if not was_seen and cause.needs_config and not (case.config and case.config.whole):
        return Unchecked(cause.id, next_steps.CONFIG)
    if not was_seen:
        return Unchecked(cause.id, next_steps.exits_by(case, cause.table))
    step = next_steps.TWO_READINGS if activity.since_boot else next_steps.DURATION
    return Unchecked(cause.id, step)


def judge(cause: Cause, activity: Activity, case: Case) -> Storm | RuledOut | Unchecked:
    limit = cause.threshold
    storming = []
    doubt = None
    for part in (activity.parts if limit.by_vcpu else ()) or (activity,):
        tally = cause.measure(part, case)
        # Events that were not seen are ruled out if too few exits are left for them to be among.
        most = tally or (cause.among(part, case) if cause.among else None)
        if not most and part.unclassified is not None:
            most = Tally(part.unclassified)
        verdict = _is_storm(limit, most, part, case) if most else None
        if verdict and tally:
            storming.append((tally, part))
        elif verdict is not False and not doubt:
            doubt = _missing(cause, activity, case, was_seen=bool(tally))
    if not storming:
        return doubt or RuledOut(cause.id)
    storming.sort(key=lambda pair: -pair[0].count)
    tallies, parts = zip(*storming, strict=True)
    return Storm(cause, case, activity, parts, add_up(tallies))


def of_reasons(*reasons: str) -> Measure:
    return lambda activity, _: activity.tally(*reasons)


def device_accesses(activity: Activity) -> Tally | None:
    """Exits for a device's memory. Without MMIO caching, KVM takes each as a memory fault."""
    named = activity.tally("tdp_misconfig")
    names = ("mmio_exits", "pf_emulate", "kvm_mmio")
    counted = [Tally(activity.counters[name]) for name in names if name in activity.counters]
    traced = [add_up(activity.addresses.values())] if activity.addresses else []
    return max(filter(None, [named, *traced, *counted]), key=lambda t: t.count, default=None)


def among_mmio(activity: Activity, _: Case) -> Tally | None:
    """The most exits that can have been for a device's memory."""
    faults = activity.tally("tdp_misconfig", "tdp_fault", "tdp_fault_or_misconfig")
    if "mmio_exits" in activity.counters or not faults:
        return device_accesses(activity)
    return faults
