# SPDX-License-Identifier: GPL-2.0-or-later
"""The benchmark guest makes exactly the crossings that each case is named for."""

from dataclasses import replace

from checks import picked
from kvmeter.bench.entry_costs import entry_guest, measure
from kvmeter.counters import names
from kvmeter.counters.counting import count
from support import ALL_TRAPS, PATIENCE, in_labs, load_kvm

SAMPLES = 20
FLUSH, NOFLUSH = "cr3_writes_flush", "cr3_writes_noflush"
PTI = {
    "off": {},
    "nopcid": {FLUSH: 2, "cr3_bit12_flips": 2},
    "pcid": {NOFLUSH: 2, "cr3_bit12_flips": 2},
}
PER_OPERATION = {
    **{name: {} for name in ("empty", "syscall-sysret", "syscall-iret", "int-iret")},
    **{name: {"invlpg_insns": 1} for name in ("fault", "fault-stamped", "invlpg")},
    "fresh-fault": {"invlpg_insns": 1, "exit_tdp_fault": 1},
    "fresh-fault-stamped": {"invlpg_insns": 1, "exit_tdp_fault": 1},
    "cr3-without-pcid": {FLUSH: 1},
    "cr3-flush": {FLUSH: 1},
    "cr3-noflush": {NOFLUSH: 1},
    **{name.replace("_", "-"): {name: 1} for name in names.GROUPS["invpcid"]},
    **{
        f"pti-{mode}-{page}-{size}": events
        for mode, events in PTI.items()
        for page in ("4K", "2M")
        for size in ("16K", "256K", "2M", "16M")
    },
    "cpuid": {"exit_cpuid": 1},
    "hypercall": {"exit_hypercall": 1},
    "msr": {"exit_msr_read": 1},
    "mmio-in-kernel": {"exit_tdp_misconfig": 1},
    "mmio-in-qemu": {"exit_tdp_misconfig": 1},
    "port-in-kernel": {"exit_io": 1},
    "port-in-qemu": {"exit_io": 1},
    "cr0-wp": {},
    "fast-path": {"exit_msr_write": 1},
    "tsc-deadline": {"exit_msr_write": 1},
    # One write sends the IPI, and one ends the interrupt that answers it.
    "ipi": {"exit_msr_write": 2},
    "nested": {"exit_nested_entry": 1, "exit_hypercall": 1},
}
WATCHED = {name for events in PER_OPERATION.values() for name in events}


@in_labs("intel", "amd")
def test_counting_form(lab, stack):
    spec = entry_guest(stack, (), SAMPLES, ALL_TRAPS)
    run = count(lab, replace(spec, append=f"{spec.append} count"), seconds=PATIENCE)
    assert run.exit_code == 0, run.console
    assert "SKIP" not in run.console
    assert "INFO: time" not in run.console
    regions = {region.name: region.marked for region in run.regions.complete}
    assert {name: picked(vcpu, WATCHED) for name, vcpu in regions.items()} == {
        case: {name: SAMPLES * events.get(name, 0) for name in WATCHED}
        for case, events in PER_OPERATION.items()
    }
    # KVM reloads the FPU once for each return to QEMU.
    assert regions["port-in-qemu"].counter("fpu_reload") == SAMPLES
    assert regions["port-in-kernel"].counter("fpu_reload") == 0
    assert regions["mmio-in-qemu"].counter("fpu_reload") == SAMPLES
    assert regions["nested"].counter("l2_exits_reflected") == SAMPLES
    # With EPT the guest owns CR0.WP. SVM cannot leave out single bits.
    writes = {"intel": 0, "amd": 2 * SAMPLES}[lab.info.kind]
    assert regions["cr0-wp"].counter("exit_cr0_write") == writes
    for vcpu in regions.values():
        assert sum(vcpu.exit_reasons.values()) == vcpu.counter("exits")


@in_labs("intel", "amd-icount")
def test_timing_form_gives_instructions_on_stock_kvm(lab, stack):
    load_kvm(lab, variant="stock")
    costs = measure(lab, entry_guest(stack, ("syscalls", "exits"), SAMPLES), PATIENCE)
    least = {
        name: case.minimum - costs.cases["empty"].minimum for name, case in costs.cases.items()
    }
    assert costs.unit == "instructions"
    # From stubs.S: the way in and the way back, and six more to build IRET's frame.
    assert [least[name] for name in ("syscall-sysret", "int-iret", "syscall-iret")] == [2, 2, 8]
    assert 100 < least["fast-path"] < least["port-in-kernel"] < least["port-in-qemu"]
    assert costs.cases["cpuid"].exits >= SAMPLES


@in_labs("intel", "amd")
def test_device_accesses_are_told_from_memory_faults_without_mmio_caching(lab, stack):
    for variant in ("patched", "stock"):
        load_kvm(lab, "mmio_caching=0", variant=variant)
        run = count(lab, entry_guest(stack, ("faults", "exits"), SAMPLES), seconds=PATIENCE)
        regions = {region.name: region.marked for region in run.regions.complete}
        faults = "exit_tdp_fault" if variant == "patched" else "pf_taken"
        for case, for_devices in (("mmio-in-kernel", SAMPLES), ("fresh-fault", 0)):
            expected = {faults: SAMPLES, "pf_emulate": for_devices}
            assert picked(regions[case], expected) == expected


@in_labs("amd")
def test_the_amd_lab_gives_no_cost(lab, stack):
    costs = measure(lab, entry_guest(stack, ("exits",), SAMPLES), PATIENCE)
    cpuid = costs.cases["cpuid"]
    assert (costs.unit, cpuid.minimum, cpuid.median, cpuid.p99) == (None, None, None, None)
    assert cpuid.exits >= SAMPLES
