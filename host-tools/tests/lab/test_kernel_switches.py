# SPDX-License-Identifier: GPL-2.0-or-later
"""Each switch of the guest series, by an effect that can be counted.

The Intel lab's TSC counts instructions. What a switch should add is counted from its source.
"""

import json
import re
from dataclasses import replace

import pytest
from kvmeter.counters.counting import count
from kvmeter.experiments.run.proof import parse_observed
from kvmeter.vm.spec import QUICK_BOOT, GuestSpec
from support import PATIENCE, in_labs, slow

CALLS = 100
PARAMETERS = "/sys/module/kvmeter/parameters"
DEFAULTS = {"copy_cutoff": "64", "branch": "none"} | dict.fromkeys(
    ("stamps", "trampoline", "fast_path", "force_iret", "hardened_usercopy", "extra_cr3_writes"),
    "0",
)


def timed(*names):
    return "".join(f"workload --batches 9 {name} {CALLS}\n" for name in names)


def samples(run):
    return [json.loads(line) for line in re.findall("^kvmeter-sample: (.*)", run.console, re.M)]


def instructions(run):
    """For each operation, in the batch that was interrupted least."""
    return [min(sample["batch_ticks"]) // CALLS for sample in samples(run)]


@pytest.fixture
def boot(lab, stack, tmp_path):
    def run_script(arguments, script, kernel=None, **options):
        root = stack.linux_root(("describe-system", "guest-exit", "workload"))
        root.add_text("script", f"set -e\ndescribe-system\n{script}")
        (tmp_path / "initrd").write_bytes(root.to_bytes())
        image = kernel or stack.with_switches.kernel.image
        append = " ".join(["loglevel=5", *QUICK_BOOT, arguments, "-- sh /script"])
        spec = GuestSpec(image, tmp_path / "initrd", append, memory_mib=96, **options)
        run = count(lab, spec, seconds=PATIENCE)
        assert run.exit_code == 0, run.console
        assert not re.search("BUG|Oops|WARNING: CPU", run.console.partition("kvmeter-guest")[2])
        return run

    return run_script


@in_labs("intel")
def test_what_each_switch_adds_to_a_system_call(boot, stack):
    three = timed("getppid", "syscall-mix", "poll1")
    flips = (
        f"echo 1 >{PARAMETERS}/hardened_usercopy\n{timed('getppid', 'poll1', 'poll2')}"
        f"echo 0 >{PARAMETERS}/hardened_usercopy\n{timed('poll2')}"
        f"echo 1 >{PARAMETERS}/force_iret\n{timed('getppid')}"
    )
    plain = boot("mitigations=off", three + flips)
    observed = parse_observed(plain.console)
    assert {name: observed[f"kvmeter.{name}"] for name in DEFAULTS} == DEFAULTS
    getppid, mix, poll1, *flipped = instructions(plain)
    hardened_getppid, hardened_poll1, hardened_poll2, poll2, by_iret = flipped
    assert hardened_getppid == getppid
    assert 0 < hardened_poll1 - poll1 < hardened_poll2 - poll2
    # IRET goes without SYSRET's checks and its change of stack. Its price is not in instructions.
    assert 10 < getppid - by_iret < 30

    # Switched off, the hooks are two jumps past the stamps and five NOPs. The compiler may also
    # keep one more register for them.
    unpatched = replace(stack.with_switches, switches=False).kernel.image
    (stock,) = instructions(boot("mitigations=off", timed("getppid"), unpatched))
    assert 7 <= getppid - stock <= 7 + 3

    # The trampoline is 10 instructions with its ENDBR. The key's function is ENDBR, NOP and RET.
    both = "mitigations=off kvmeter.trampoline=1 kvmeter.branch="
    four = f"{three}workload --batches 9 file-copy {CALLS} block=7 size=7k\n"
    keyed = instructions(boot(both + "key", four))
    assert keyed[:3] == [getppid + 10 + 3, mix + 5 * 10, poll1 + 10]
    # A flag takes a load, a test and a jump in place of the NOP.
    flagged = instructions(boot(both + "flag kvmeter.copy_cutoff=0", four))
    assert flagged[:2] == [keyed[0] + 2, keyed[1]]
    # Each of two copies was four instructions and six a byte, and is at most one a byte.
    assert 2 * (4 + 5 * 7 - 1) <= keyed[3] - flagged[3] <= 2 * (4 + 6 * 7) + 1

    # Six registers are neither pushed nor popped, and thirteen are not cleared.
    fast = instructions(boot("mitigations=off kvmeter.fast_path=1", three))
    assert getppid - fast[0] >= 12 + 13
    assert mix - fast[1] >= 5 * (12 + 13)


@pytest.mark.slow
@in_labs("intel")
def test_a_file_copy_is_as_long_wherever_the_timer_tick_falls(boot):
    script = f"workload --batches 9 file-copy {CALLS} block=7 size=7k\n" * 25
    assert len(set(instructions(boot("mitigations=off", script)))) == 1


@in_labs("amd")
@pytest.mark.parametrize(
    ("arguments", "writes", "noflush"),
    [
        slow("pti=off kvmeter.extra_cr3_writes=4", 4, 4),
        ("pti=on kvmeter.extra_cr3_writes=1 kvmeter.fast_path=1", 3, 3),
        ("pti=on nopcid kvmeter.extra_cr3_writes=2", 4, 0),
        ("pti=off kvmeter.trampoline=1 kvmeter.force_iret=1", 0, 0),
    ],
)
def test_cr3_writes_for_each_call(boot, arguments, writes, noflush):
    calls = 2000
    run = boot(arguments, f"workload --region calls getppid {calls}", traps=("cr3",), regions=True)
    counted = run.regions.complete[0].marked
    # The region's edges are two more calls, and under PTI each interrupt is two writes.
    slack = 4 * writes + 2 * counted.counter("irq_injections") + 8
    assert 0 <= counted.counter("cr3_writes") - writes * calls <= slack
    # The first return to user mode after a switch of process may flush.
    assert abs(counted.counter("cr3_writes_noflush") - noflush * calls) <= (slack if noflush else 0)


@in_labs("intel", "amd")
def test_all_switches_at_once_under_pti(boot, lab):
    switches = (
        "stamps=1 trampoline=1 fast_path=1 extra_cr3_writes=1 hardened_usercopy=1 branch=flag"
    )
    arguments = " ".join(["pti=on", *(f"kvmeter.{each}" for each in switches.split())])
    checks = "workload check-signals 50\nworkload check-memory 3\nworkload shell 1\n"
    run = boot(arguments, checks + timed("syscall-crossing", "fault-crossing", "context-switch"))
    assert "pti" in parse_observed(run.console)["flags"].split()
    by_call, by_fault = (sample["one_way"] for sample in samples(run)[:2])
    if lab.info.tick_unit == "instructions":
        # From one RDTSC to the next: LFENCE, MOV, LFENCE, RDTSC. Entry adds the call's two
        # instructions, ENDBR, a NOP, four to find the request and two moves. A fault takes one
        # to raise, and two to find that it came from user mode.
        assert (by_call["empty"], by_call["entry"], by_fault["entry"]) == (4, 14, 15)
        # Nothing of the handler, which is thousands of instructions for a fault.
        assert 4 < by_call["exit"] < by_fault["exit"] < 20


@in_labs("amd")
def test_a_switch_that_cannot_work_reads_back_as_off(boot):
    run = boot("kvmeter.copy_cutoff=0 kvmeter.extra_cr3_writes=65 kvmeter.branch=maybe", "")
    observed = parse_observed(run.console)
    assert "fsrm" in observed["cpuid"]
    assert {name: observed[f"kvmeter.{name}"] for name in DEFAULTS} == DEFAULTS
