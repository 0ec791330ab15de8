# SPDX-License-Identifier: GPL-2.0-or-later
"""What `make bench` measures: the cost of our observing beside that of others, in the labs.

Exits with status 1 if a target is missed.
"""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kvmeter.attribution.boot_samples import DENSE_PERIOD
from kvmeter.attribution.booted import qemu_pid
from kvmeter.attribution.host_reader import host_reader
from kvmeter.attribution.sampling import PERIOD
from kvmeter.attribution.tasks import TaskLayout
from kvmeter.bench.entry_costs import entry_guest, measure, read_costs
from kvmeter.bench.results import EntryCost
from kvmeter.build.programs import build_programs
from kvmeter.build.sources import LINUX, QEMU
from kvmeter.build.stack import Stack
from kvmeter.counters.counting import count
from kvmeter.counters.snapshot import Snapshot
from kvmeter.counters.sources.qmp import QmpSource
from kvmeter.errors import KvmeterError
from kvmeter.hosts.alongside import alongside
from kvmeter.hosts.base import Deadline
from kvmeter.hosts.emulators import BOCHS_INSTRUCTIONS_PER_SECOND
from kvmeter.hosts.kinds import AMD_ICOUNT_LAB, INTEL_LAB
from kvmeter.hosts.kvm import KvmChoice
from kvmeter.hosts.lab import Lab, boot_lab
from kvmeter.hosts.lab_image import standard_lab
from kvmeter.output.terminal import print_table, print_text
from kvmeter.progress import log, show_progress
from kvmeter.vm.guest import Guest, start_guest
from kvmeter.vm.image import own_guest
from kvmeter.vm.spec import GuestSpec

SAMPLES, SNAPSHOTS, SECONDS = 2000, 5, 1200
EXITS = ("cpuid", "port-in-kernel", "port-in-qemu", "fast-path")
COUNTING, TIMING = "kvmeter, counting", "kvmeter, counting and timing"
SAMPLING = "kvmeter, counting and sampling"
# Free memory that holds zeros, so that KVM follows a pointer as it does in Linux.
NO_TASK = TaskLayout(0x5F8, 0x5F8)
PEERS = {
    "the smallest BPF counter, raw tracepoint": ["observe", "raw"],
    "the same, ordinary tracepoint": ["observe", "bpf"],
    "perf kvm stat record": ["perf", "kvm", "stat", "record", "-odata", "-a", "--"],
    "kvm_stat's method": ["observe", "filters"],
}
# What was measured, the figure, and the most that it may be.
Target = tuple[str, float, float]


def without_window(cases: dict[str, EntryCost]) -> dict[str, int]:
    empty = cases["empty"].minimum or 0
    return {name: (case.minimum or 0) - empty for name, case in cases.items()}


def least(lab: Lab, spec: GuestSpec) -> dict[str, int]:
    return without_window(measure(lab, spec, SECONDS).cases)


@contextmanager
def _sampled(guest: Guest) -> Iterator[Callable[[Snapshot], Snapshot]]:
    def check(snapshot: Snapshot) -> Snapshot:
        samples = reader.finish()
        kept = [sample for place in samples.places.values() for sample in place.kept]
        if samples.has_lost or sum(bool(sample.stack) for sample in kept) < SAMPLES / DENSE_PERIOD:
            raise KvmeterError("KVM did not take whole samples")
        return snapshot

    with host_reader(guest.host, qemu_pid(guest)) as reader:
        reader.set(DENSE_PERIOD, NO_TASK)
        guest.while_waiting = reader.fetch
        yield check


def mean_with_sampling(lab: Lab, spec: GuestSpec) -> dict[str, int]:
    """With 1 exit in 16 sampled, the least is not one of them, and the 99th percentile is.

    Call this before any guest is timed, since timing's static key stays on for a second after.
    """
    cases = read_costs(count(lab, spec, seconds=SECONDS, observer=_sampled)).cases
    sample = (cases["cpuid"].p99 or 0) - (cases["cpuid"].minimum or 0)
    print_text(f"\nOne sample takes {sample:,} instructions, once in {PERIOD} exits.")
    return {name: cost + math.ceil(sample / PERIOD) for name, cost in without_window(cases).items()}


def print_added(stock: dict[str, int], observed: dict[str, dict[str, int]]) -> None:
    print_text(f"\nInstructions per exit, round trip; the least of {SAMPLES:,}\n")
    print_table(
        ["observer", *EXITS],
        [["none (stock KVM)", *(f"{stock[case]:,}" for case in EXITS)]]
        + [[name, *(f"{got[c] - stock[c]:+,}" for c in EXITS)] for name, got in observed.items()],
    )


def compare_observers(lab: Lab, stack: Stack) -> list[Target]:
    spec = entry_guest(stack, ("exits",), SAMPLES)
    lab.load_kvm(KvmChoice("stock"))
    log.info("Measuring stock KVM")
    stock, observed = least(lab, spec), {}
    lab.load_kvm(KvmChoice("patched"))
    sampling = mean_with_sampling(lab, spec)
    for name, timing in ((COUNTING, False), (TIMING, True)):
        log.info("Measuring %s", name)
        observed[name] = least(lab, replace(spec, timing=timing))
    observed[SAMPLING] = sampling
    lab.load_kvm(KvmChoice("stock"))
    for name, argv in PEERS.items():
        log.info("Measuring %s", name)
        with lab.workspace() as directory, alongside(lab, directory, argv) as output:
            observed[name] = least(lab, spec)
        if argv[0] == "observe" and int(output) < SAMPLES * len(EXITS):
            raise KvmeterError(f"{name} saw only {int(output)} exits")

    print_added(stock, observed)
    return [
        *(
            (f"{name}: added to a CPUID exit", observed[name]["cpuid"] - stock["cpuid"], most)
            for name, most in ((COUNTING, 8), (TIMING, 32))
        ),
        ("sampling, over counting", observed[SAMPLING]["cpuid"] - observed[COUNTING]["cpuid"], 20),
    ]


def svm_costs(stack: Stack) -> list[Target]:
    """SVM has one exit code for both directions of an MSR, and one for faults and MMIO."""
    exits = {"cpuid": "CPUID", "msr": "MSR", "mmio-in-kernel": "NPF"}
    spec = entry_guest(stack, ("exits",), SAMPLES)
    with boot_lab(standard_lab(stack, AMD_ICOUNT_LAB.name), KvmChoice("stock")) as lab:
        log.info("Measuring SVM")
        stock = least(lab, spec)
        lab.load_kvm(KvmChoice("patched"))
        sampling = mean_with_sampling(lab, spec)
        counting, timing = (least(lab, replace(spec, timing=on)) for on in (False, True))
    print_text(f"\nThe same on SVM, in {lab.info.description}\n")
    print_table(
        ["observer", *exits],
        [["none (stock KVM)", *(f"{stock[case]:,}" for case in exits)]]
        + [
            [name, *(f"{got[case] - stock[case]:+,}" for case in exits)]
            for name, got in ((COUNTING, counting), (TIMING, timing), (SAMPLING, sampling))
        ],
    )
    return [
        *(
            (f"SVM, {name}: added to {exit_name}", got[case] - stock[case], most)
            for name, got, most in ((COUNTING, counting, 12), (TIMING, timing, 36))
            for case, exit_name in exits.items()
        ),
        ("SVM, sampling, over counting", sampling["cpuid"] - counting["cpuid"], 20),
    ]


def show_trapped_costs(lab: Lab, stack: Stack) -> None:
    log.info("Measuring traps")
    trapped = least(lab, entry_guest(stack, ("paging",), 200, ("cr3", "invpcid", "invlpg")))
    cases = ("cr3-noflush", "cr3-flush", "invpcid-address", "invlpg")
    print_text()
    print_table(["trapped", "instructions"], ([case, f"{trapped[case]:,}"] for case in cases))


def _main_thread_instructions(lab: Lab) -> float:
    script = "for p in /proc/[0-9]*; do grep -q ^qemu $p/comm && cat $p/schedstat; done; :"
    nanoseconds = int(lab.run(["sh", "-c", script]).stdout.split()[0])
    return nanoseconds / 1e9 * BOCHS_INSTRUCTIONS_PER_SECOND


def snapshot_scaling(lab: Lab, stack: Stack) -> list[Target]:
    costs = {}
    for vcpus in (1, 8, 64):
        log.info("Measuring a snapshot of %d vCPUs", vcpus)
        spec = GuestSpec(*own_guest(stack, "pae"), smp=vcpus)
        with start_guest(lab, spec, paused=True) as guest:
            source = QmpSource(guest.qmp, lab.info)
            samples = []
            for _ in range(SNAPSHOTS):
                before = _main_thread_instructions(lab)
                source.snapshot()
                samples.append(_main_thread_instructions(lab) - before)
        costs[vcpus] = min(samples)
    print_text()
    print_table(
        ["vCPUs", "QEMU's instructions per snapshot", "per vCPU"],
        ([str(n), f"{cost / 1e6:.1f} M", f"{cost / n / 1e6:.2f} M"] for n, cost in costs.items()),
    )
    return [
        *((f"snapshot of {n} vCPUs, over one of 1", costs[n] / costs[1], n) for n in (8, 64)),
        ("snapshot of 64 vCPUs, in millions of instructions", costs[64] / 1e6, 193),
    ]


def polling_exits(lab: Lab, stack: Stack) -> Target:
    """Host interrupts make exits anyway. A kick would show as a return to QEMU."""
    with start_guest(lab, GuestSpec(*own_guest(stack, "misbehave"), "spin")) as guest:
        guest.wait("misbehaving\n", Deadline(SECONDS))
        source = QmpSource(guest.qmp, lab.info)
        first, *_, last = (source.snapshot() for _ in range(20))
    kicks = last.since(first).vcpus[0].counter("fpu_reload")
    assert kicks is not None
    return "vCPU interrupted by 20 snapshots", kicks, 0


def run(stack: Stack) -> bool:
    if not (perf := shutil.which("perf")):
        raise KvmeterError("this machine lacks perf (on Debian: linux-perf)")
    observe = build_programs("observers", Path(__file__).with_name("observers")) / "observe"
    spec = replace(standard_lab(stack, INTEL_LAB.name), programs=(Path(perf), observe))
    with boot_lab(spec, KvmChoice()) as lab:
        print_text(f"Host: {lab.info.description}, Linux {stack.pristine_linux.release}")
        targets = compare_observers(lab, stack)
        lab.load_kvm(KvmChoice())
        show_trapped_costs(lab, stack)
        targets += [*snapshot_scaling(lab, stack), polling_exits(lab, stack)]
    targets += svm_costs(stack)
    sizes = json.loads((stack.patched_modules / "vcpu-bytes.json").read_text())
    targets.append(("bytes added to a vCPU", sizes["patched"] - sizes["stock"], 4096))
    return print_targets(targets)


def print_targets(targets: list[Target]) -> bool:
    """Returns whether all are met."""
    print_text()
    print_table(
        ["target", "measured", "at most", ""],
        (
            [what, f"{round(figure, 1):,}", f"{most:,}", "met" if figure <= most else "MISSED"]
            for what, figure, most in targets
        ),
    )
    return all(figure <= most for _, figure, most in targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--linux", choices=LINUX.packages, default=Stack.linux)
    parser.add_argument("--qemu", choices=QEMU.packages, default=Stack.qemu)
    show_progress()
    try:
        sys.exit(0 if run(Stack(**vars(parser.parse_args()))) else 1)
    except KvmeterError as error:
        sys.exit(f"{error.evidence}\nkvmeter: {error}".strip())
