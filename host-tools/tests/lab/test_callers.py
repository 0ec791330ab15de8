# SPDX-License-Identifier: GPL-2.0-or-later
"""Processes and callers, in a guest whose exits only they tell apart: see callers/callers.c."""

import json
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pytest
from inside_lab import kvmeter_in, lab_with_kvmeter
from kvmeter.attribution.booted import observe_code
from kvmeter.attribution.symbol_files import read_symbols
from kvmeter.attribution.wishes import CodeWishes
from kvmeter.build.programs import build_programs
from kvmeter.counters.counting import count
from kvmeter.vm.guest import start_guest
from planted import PREPARE, ROUNDS_IN_KERNEL, planted_guest
from support import PATIENCE, guest_spec, in_labs, slow, wait_for

# From Linux's drivers/pci/: the callers of pci_conf1_read(), without those that make tail calls.
THROUGH_SYSFS = ("pci_user_read_config_dword", "pci_read_config", "kernfs_fop_read_iter")
THROUGH_PROC = ("pci_user_read_config_dword", "proc_bus_pci_read", "proc_reg_read")


@pytest.fixture(scope="module")
def program():
    return build_programs("callers", Path(__file__).with_name("callers")) / "callers"


@pytest.fixture
def guest_running(stack, program, tmp_path):
    root = stack.linux_root(("guest-exit",))
    root.add("bin/callers", program)
    (initrd := tmp_path / "initrd").write_bytes(root.to_bytes())
    # Page table isolation hides the kernel's tasks from a user program's CR3.
    return lambda command: replace(guest_spec("linux", f"quiet pti=on -- {command}"), initrd=initrd)


def counted(lab, spec, *programs):
    observer = partial(observe_code, CodeWishes(tuple(map(read_symbols, programs))), spec.image)
    code = count(lab, spec, seconds=4 * PATIENCE, observer=observer).snapshot.code
    assert code.exact
    assert not [note for note in code.notes if "lost" in note]
    return [asdict(row) for row in code.rows]


def origins(rows, reason, function, depth, process=None):
    found = Counter()
    for row in rows:
        is_there = (row["reason"], row["function"]) == (reason, function)
        if is_there and process in (None, row["process"]):
            found[row["process"], tuple(row["callers"] or ())[:depth]] += row["count"]
    return found


def assert_three_to_one(found, often, seldom, points):
    assert found.keys() == {often, seldom}
    assert 100 * found[often] / found.total() == pytest.approx(75, abs=points)


def assert_cpuids_told_apart(rows, points):
    # A program has no ORC tables, so its callers are guesses.
    found = origins(rows, "cpuid", "leaf", 1)
    assert_three_to_one(found, ("major", ("often?",)), ("minor", ("seldom?",)), points)
    return found.total()


def assert_reads_told_apart(rows, points):
    found = origins(rows, "io", "pci_conf1_read", 3, "reader")
    assert_three_to_one(found, ("reader", THROUGH_SYSFS), ("reader", THROUGH_PROC), points)


@in_labs(slow("intel"), "amd")
def test_count_names_processes_and_callers(lab, guest_running, program):
    rows = counted(lab, guest_running("callers 2000 1000 500"), program)
    assert assert_cpuids_told_apart(rows, points=12) == 8000
    assert_reads_told_apart(rows, points=12)
    # KVM's fast path handles the timer's MSR, and has moved RIP on when the sample is taken.
    timer = [row for row in rows if row["reason"] == "msr_write" and row["process"] == "sleeper"]
    assert any("clockevents_program_event" in (row["callers"] or ()) for row in timer)


@pytest.mark.slow
@in_labs("amd")
def test_shares_are_within_two_points_although_the_loop_has_a_fixed_period(
    lab, guest_running, program
):
    """The loop makes 4 exits, and the mean interval is 16. Two points are 4 standard errors."""
    rows = counted(lab, guest_running("callers 32000 0 0"), program)
    assert assert_cpuids_told_apart(rows, points=2) == 128_000


@pytest.mark.slow
@in_labs("amd")
def test_debians_kernel_and_a_module_are_unwound_from_their_own_memory(lab, stack):
    script = f"{PREPARE}\nprintf stormer >/proc/$$/comm\n{ROUNDS_IN_KERNEL.format(200)}"
    rows = counted(lab, planted_guest(stack, script, append="acpi=off pci=off"))
    assert origins(rows, "cpuid", "planted_cpuid", 2) == {
        ("stormer", ("run_rounds", "param_attr_store")): 200 * 13
    }
    assert origins(rows, "io", "ioread16be", 3) == {
        ("stormer", ("call_ioread16be", "run_rounds", "param_attr_store")): 200 * 5
    }


@pytest.mark.slow
def test_stat_names_processes_and_callers(stack, guest_running, program):
    files = {"/vmlinux": stack.kernel.objects / "vmlinux", "/callers": program}
    spec = guest_running('"echo started; while :; do callers 2000 1000 0; done"')
    with (
        lab_with_kvmeter(stack, "amd", (), files=files, cpus=2) as lab,
        start_guest(lab, spec) as guest,
    ):
        wait_for(guest, "started\n")
        pid = lab.output("pidof", "qemu-system-x86_64").strip()
        options = ("--guest-memory", "--symbols=/vmlinux", "--symbols=/callers", "--format=json")
        done = kvmeter_in(lab, "stat", "--pid", pid, "--interval=60", "--by-code", *options)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["code"]
    # A lab makes too few exits for 1 in 1,024 to give the shares.
    assert origins(rows, "cpuid", "leaf", 1)["major", ("often?",)]
    assert origins(rows, "io", "pci_conf1_read", 3)["reader", THROUGH_SYSFS]
