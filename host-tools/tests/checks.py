# SPDX-License-Identifier: GPL-2.0-or-later
"""Assertions that the mutation tests run too, to see each of them fail."""

from kvmeter.counters.counting import count
from kvmeter.selfcheck.known_counts import EVENTS_PER_ROUND, EXITS_PER_ROUND
from support import ALL_TRAPS, PATIENCE, chosen_stack, guest_spec

# Outside its region, each vCPU writes CR3 once as it starts.
AT_START = {"cr3_writes": 1, "cr3_writes_flush": 1}


def picked(vcpu, names):
    return {name: vcpu.counter(name) for name in names}


def times(counts, rounds):
    return {name: number * rounds for name, number in counts.items()}


def assert_reasons_sum_to_exits(vcpus):
    for vcpu in vcpus:
        assert vcpu.exit_reasons
        assert sum(vcpu.exit_reasons.values()) == vcpu.counter("exits")


def run_counts(lab, traps=ALL_TRAPS, **options):
    """Run the guest on all of the lab's CPUs, and check what holds with or without traps."""
    spec = guest_spec("counts", smp=lab.spec.cpus, traps=traps, regions=True, **options)
    run = count(lab, spec, seconds=PATIENCE)
    assert run.exit_code == 0, run.console
    assert "pcid=1 invpcid=1" in run.console
    assert [region.marking_vcpu for region in run.regions.complete] == [*range(lab.spec.cpus)]
    assert_reasons_sum_to_exits(run.snapshot.vcpus)
    for rounds, region in enumerate(run.regions.complete, 1):
        assert picked(region.marked, EXITS_PER_ROUND) == times(EXITS_PER_ROUND, rounds)
        assert_reasons_sum_to_exits([region.marked])
    return run


def assert_events_exact(run):
    pairs = zip(run.snapshot.vcpus, run.regions.complete, strict=True)
    for rounds, (whole, region) in enumerate(pairs, 1):
        expected = times(EVENTS_PER_ROUND, rounds)
        assert picked(region.marked, expected) == expected
        assert picked(whole, expected) == {n: c + AT_START.get(n, 0) for n, c in expected.items()}
        assert {whole.coverage(event) for event in ALL_TRAPS} == {"full"}


def run_selftest(lab):
    with lab.workspace() as directory:
        lab.put(chosen_stack().selftest, directory / "kvmeter_test")
        result = lab.run(["./kvmeter_test"], directory, PATIENCE)
    return result.status, (result.stdout + result.stderr).decode()
