# SPDX-License-Identifier: GPL-2.0-or-later
"""KVM's counters against guests that make a known number of each event."""

import pytest
from checks import (
    EVENTS_PER_ROUND,
    assert_events_exact,
    assert_reasons_sum_to_exits,
    picked,
    run_counts,
    run_selftest,
)
from kvmeter.counters import names
from kvmeter.counters.counting import count
from support import ALL_TRAPS, PATIENCE, guest_spec, in_labs, load_kvm, shadow_paging, slow


def assert_not_observed(run):
    for vcpu in (*run.snapshot.vcpus, *(region.marked for region in run.regions.complete)):
        assert picked(vcpu, EVENTS_PER_ROUND) == dict.fromkeys(EVENTS_PER_ROUND)
        assert picked(vcpu, names.INDUCED) == dict.fromkeys(names.INDUCED, 0)


@in_labs("intel", slow("intel-smp"), "amd")
def test_exact_with_the_switch_on(lab):
    run = run_counts(lab)
    assert_events_exact(run)
    region = run.regions.complete[0].marked
    # Seven writes in ring 0 fault after they have exited. Reads are not trapped.
    assert picked(region, ["exit_cr3_write", "induced_exits_cr3_write", "exit_cr3_read"]) == {
        "exit_cr3_write": 172 + 7,
        "induced_exits_cr3_write": 172 + 7,
        "exit_cr3_read": 0,
    }
    assert region.counter("exit_invlpg") == region.counter("induced_exits_invlpg") == 23


@in_labs("intel", "amd")
def test_null_with_the_switch_off(lab):
    run = run_counts(lab, traps=())
    assert_not_observed(run)
    assert run.snapshot.vcpus[0].counter("exit_cr3_write") == 0
    assert run.snapshot.vcpus[0].counter("exit_cpuid_ns") is None


@in_labs("intel")
def test_without_unrestricted_guest(lab):
    load_kvm(lab, "unrestricted_guest=0")
    run = run_counts(lab)
    assert_events_exact(run)
    whole = run.snapshot.vcpus[0]
    # KVM needs the write that comes before paging for itself, and emulates real mode.
    assert whole.counter("exit_cr3_write") - whole.counter("induced_exits_cr3_write") == 1
    assert whole.counter("exit_invalid_state") > 0
    assert_not_observed(run_counts(lab, traps=()))


@in_labs("intel", "amd")
@pytest.mark.parametrize("traps", [(), ALL_TRAPS], ids=["off", "on"])
def test_shadow_paging_is_exact_either_way(lab, traps):
    load_kvm(lab, shadow_paging(lab))
    run = run_counts(lab, traps)
    assert_events_exact(run)
    region = run.regions.complete[0].marked
    assert region.counter("exit_cr3_read") == 47
    assert picked(region, names.INDUCED) == dict.fromkeys(names.INDUCED, 0)
    assert run.snapshot.vcpus[0].counter("exit_page_fault") > 0


@in_labs("intel", "amd")
def test_each_trap_covers_only_its_own(lab):
    region = run_counts(lab, traps=("invpcid",)).regions.complete[0].marked
    # VMX has one control for the two.
    invlpgs = 23 if lab.info.kind == "intel" else None
    assert picked(region, ["cr3_writes", "invpcid_context", "invlpg_insns"]) == {
        "cr3_writes": None,
        "invpcid_context": 13,
        "invlpg_insns": invlpgs,
    }


@in_labs("intel", "amd")
def test_pae_guest(lab):
    run = count(lab, guest_spec("pae", traps=("cr3",)), seconds=PATIENCE)
    assert (run.exit_code, run.snapshot.vcpus[0].counter("cr3_writes")) == (0, 1 + 53)


@in_labs("intel", "amd")
def test_timing_covers_every_exit_of_a_region(lab):
    run = run_counts(lab, timing=True)
    assert_events_exact(run)
    region = run.regions.complete[0].marked
    for exit_class, histogram in names.HISTOGRAMS.items():
        reasons = [f"exit_{r}" for r, c in names.CLASS_OF.items() if c == exit_class]
        buckets = region.histogram(histogram)
        assert sum(buckets) == sum(map(region.counter, reasons))
        # The buckets bound the total, which they would not if they came in reverse.
        total = sum(region.counter(f"{reason}_ns") for reason in reasons)
        upper = sum(number << bucket for bucket, number in enumerate(buckets))
        assert upper // 2 <= total <= upper
    assert region.counter("exit_cpuid_ns") > 0


@in_labs("intel", "amd")
def test_stock_kvm_has_its_own_counters_and_none_of_ours(lab):
    load_kvm(lab, variant="stock")
    run = count(lab, guest_spec("counts", regions=True), seconds=PATIENCE)
    (region,) = run.regions.complete
    assert picked(region.marked, ["hypercalls", "io_exits"]) == {"hypercalls": 31, "io_exits": 37}
    assert {run.snapshot.vcpus[0].counter(name) for name in names.ALL} == {None}


@in_labs("intel", "amd")
def test_names_are_the_kernels(lab):
    load_kvm(lab, variant="stock")
    stock = count(lab, guest_spec("pae"), seconds=PATIENCE).snapshot.vcpus[0].stats
    load_kvm(lab)
    patched = count(lab, guest_spec("pae"), seconds=PATIENCE).snapshot.vcpus
    state = {f"observed_{group}{end}" for group in names.GROUPS for end in ("", "_changes")}
    assert patched[0].stats.keys() - stock.keys() == {*names.ALL, *state, "trapping", "trap_budget"}
    assert_reasons_sum_to_exits(patched)


@in_labs("intel", "amd")
def test_kernel_selftest(lab):
    status, output = run_selftest(lab)
    assert status == 0, output
    assert "pass:16 fail:0 xfail:0 xpass:0 skip:0" in output
