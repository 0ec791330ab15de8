# SPDX-License-Identifier: GPL-2.0-or-later
"""Storms of interrupts, of the IPIs and timers that raise them, and of vCPUs that spin."""

from kvmeter.doctor.advice import next_steps
from kvmeter.doctor.advice.change import Change
from kvmeter.doctor.evidence.activity import Activity, Tally, add_up, busiest
from kvmeter.doctor.evidence.case import Case
from kvmeter.doctor.findings import NO_PRICE, Finding, Price
from kvmeter.doctor.rules.halts import short_halts
from kvmeter.doctor.rules.storms import Cause, Storm, Threshold, of_reasons
from kvmeter.doctor.rules.timers import HYPERV_PRICE
from kvmeter.model import thresholds

_MSR_REASONS = ("msr_write", "msr_read", "msr_access")
_APIC_REASONS = ("apic_access", "apic_write")
_IPI_ADVICE = (
    "An IPI wakes a thread on another vCPU or flushes its TLB: /proc/interrupts in a Linux guest "
    "shows which, as RES, CAL and TLB. Keep threads that talk to each other on one vCPU, or give "
    "the VM fewer vCPUs. A guest that polls when idle (`modprobe cpuidle-haltpoll force=1`) needs "
    "no IPI to wake, and a host with IPI virtualization or AVIC sends one without an exit."
)
_TIMER_ADVICE = (
    "Find what sets so many timers, with /proc/timer_list or powertop in a Linux guest, or "
    "`powercfg /energy` in Windows. A guest that goes idle very often also stops and starts its "
    "tick each time, which nohz=off on its kernel's command line avoids."
)
_HARDWARE_APIC = (
    "Let the processor run the APIC: /sys/module/kvm_intel/parameters/enable_apicv or "
    "/sys/module/kvm_amd/parameters/avic should be on, where the host has it."
)


def _msr_exits(activity: Activity, case: Case) -> Tally | None:
    exits = activity.tally(*_MSR_REASONS)
    if not exits and activity.msrs is not None:
        exits = add_up(activity.msrs.values())
    # The guest sets its timer around each halt, and the finding on short halts covers that.
    halts = short_halts(activity, case)
    return Tally(0) if exits and halts and exits.count <= 2.5 * halts.count else exits


def _explain_msrs(storm: Storm) -> Finding:
    worst, case = storm.parts[0], storm.case
    counters, count = worst.counters, (worst.tally(*_MSR_REASONS) or storm.tally).count
    ipis = (worst.accesses("msr", "IPI") or Tally(counters.get("kvm_apic_ipi", 0))).count
    expiries = Tally(counters.get("kvm_wait_lapic_expire", 0))
    timers = (worst.accesses("msr", "timer", "TSC deadline") or expiries).count
    places = busiest(worst.places["msr"] or {}, 3)
    evidence = [f"{tally.count:,} went to the MSR {name}." for name, tally in places]
    change = Change()
    if 2 * ipis >= count:
        title, advice = "An IPI storm: the vCPUs interrupt each other through an MSR", [_IPI_ADVICE]
        evidence = evidence or [f"The guest sent {ipis:,} IPIs."]
        change = Change(("hv-vpindex", "hv-ipi")) if case.windows else change
    elif 2 * timers >= count:
        title, advice = "A timer storm: the guest sets its timer through an MSR", [_TIMER_ADVICE]
        evidence = evidence or [f"Its timer expired at the same rate, {timers:,} times."]
    elif places:
        title, advice = f"An MSR storm, mostly on {places[0][0]}", [next_steps.GUEST_CODE]
    else:
        title = "An MSR storm, which as a rule is IPIs or the timer"
        advice = [f"To tell which: {next_steps.exits_by(case, 'msr')}", _IPI_ADVICE, _TIMER_ADVICE]
    price = HYPERV_PRICE if change else NO_PRICE
    return storm.finding(title, "MSR exits", advice, evidence=evidence, change=change, price=price)


def _apic_exits(activity: Activity, _: Case) -> Tally | None:
    """On AMD they are faults like any other access to a device, and only the address tells."""
    traced = activity.accesses("mmio", "APIC")
    if traced and (io_apic := activity.accesses("mmio", "I/O APIC")) and io_apic.count:
        traced = Tally(traced.count - io_apic.count)
    found = filter(None, [activity.tally(*_APIC_REASONS), traced])
    return max(found, key=lambda tally: tally.count, default=None)


def _explain_apic(storm: Storm) -> Finding:
    windows = storm.case.may_be_windows
    return storm.finding(
        "The guest reaches its APIC through memory, and KVM emulates each access",
        "APIC accesses",
        [
            "Give the guest x2apic, whose MSRs need no instruction to be emulated, and take any "
            "nox2apic off a Linux guest's command line. Windows gains from hv-vapic.",
            _HARDWARE_APIC,
        ],
        change=Change(("x2apic", "hv-vapic") if windows else ("x2apic",)),
        price=HYPERV_PRICE if windows else Price("None.", "None: KVM emulates x2apic on any host."),
    )


def _explain_interrupts(storm: Storm) -> Finding:
    return storm.finding(
        "The host's interrupts keep throwing the guest out",
        "exits for external interrupts",
        [
            "Watch /proc/interrupts on the host to see which they are. Move a device's interrupts "
            "off the CPUs that run the vCPUs, with /proc/irq/N/smp_affinity_list.",
            f"If they are IPIs, KVM is sending the guest its own interrupts. {_HARDWARE_APIC}",
        ],
    )


def _explain_pause(storm: Storm) -> Finding:
    is_linux = not storm.case.may_be_windows
    return storm.finding(
        "The vCPUs spin on locks, whose holders may not be running",
        "PAUSE exits",
        [
            "Give each vCPU a host CPU of its own, or give the VM fewer vCPUs. With kvm-pv-unhalt, "
            "a Linux guest sleeps instead of spinning. If no vCPU waits for a host CPU, the lock "
            "is contended in the guest.",
            next_steps.GUEST_CODE,
        ],
        change=Change(("kvm-pv-unhalt",) if is_linux else ()),
        reasons=("pause",),
    )


def _threshold(per_second: int, share_alone: float | None, timed: bool = True) -> Threshold:
    return Threshold(per_second, 0.1, share_alone, by_vcpu=True, spread=True, timed=timed)


CAUSES = (
    Cause(
        "msr-storm",
        _threshold(thresholds.MSR_EXITS, share_alone=0.8),
        _msr_exits,
        _explain_msrs,
        _MSR_REASONS,
        # Each write raises an interrupt, which is often an exit too.
        exits_each=2,
    ),
    Cause(
        "apic-mmio-storm",
        _threshold(thresholds.APIC_EXITS, share_alone=0.4),
        _apic_exits,
        _explain_apic,
        (*_APIC_REASONS, "tdp_misconfig", "tdp_fault_or_misconfig"),
        among=of_reasons("tdp_fault_or_misconfig"),
        table="mmio",
        assumed_us=3,
    ),
    Cause(
        "interrupt-storm",
        _threshold(thresholds.INTERRUPT_EXITS, share_alone=None, timed=False),
        of_reasons("external_interrupt"),
        _explain_interrupts,
    ),
    Cause(
        "pause-storm",
        _threshold(thresholds.PAUSE_EXITS, share_alone=0.5, timed=False),
        of_reasons("pause"),
        _explain_pause,
    ),
)
