# SPDX-License-Identifier: GPL-2.0-or-later
"""From an emulator's log to the functions of a case."""

import pytest
from kvmeter.attribution.host_path import FunctionCost, costly_operation, kernel_symbols
from kvmeter.bench.traced_samples import functions_of_cases
from kvmeter.errors import KvmeterError
from kvmeter.hosts.tracing import Step, read_stretches
from support import assert_refused, kvmeter

KERNEL = kernel_symbols(
    "ffffffff81000000 T schedule\n"
    "ffffffff81000100 t schedule.cold\n"
    "ffffffff81000200 T _etext\n"
    "ffffffffa0000ff0 t vmx_vcpu_run.isra.0\t[kvm_intel]\n"
)
RDTSC, GUEST_NOP = Step(0x401000, b"\x0f\x31"), Step(0x401002, b"\x90")
HOST_NOP = Step(0xFFFFFFFF81000000, b"\x90")


# The encodings are those of GNU as.
@pytest.mark.parametrize(
    ("code", "operation"),
    [
        ("0f78c3", "vmread"),
        ("0f79d8", "vmwrite"),
        ("0f32", "rdmsr"),
        ("0f30", "wrmsr"),
        ("0fa2", "cpuid"),
        ("0f22d8", "cr_write"),
        ("0f20d8", None),
        ("0f00d8", "ltr"),
        ("0f002d00000000", "verw"),
        ("f0ff00", "locked"),
        ("8707", "locked"),
        ("87d9", None),
        ("3eff00", None),
        ("ffd0", "indirect_branch"),
        ("3eff20", "indirect_branch"),
        ("e800000000", None),
        ("c3", None),
        ("", None),
    ],
)
def test_costly_operations(code, operation):
    assert costly_operation(bytes.fromhex(code)) == operation


def test_bochs_log():
    log = """\
(0) [0x000004a00013] 002b:0000000000400013 (unk. ctxt): ret                       ; c3
Tracing enabled for CPU0
(0).[57] [0x000004a00013] 002b:0000000000400013 (unk. ctxt): ret                       ; c3
(0).[58] [0x000004a00a13] 002b:0000000000400a13 (unk. ctxt): rdtsc                     ; 0f31
(0) Magic breakpoint
"""
    assert read_stretches("bochs", log.splitlines(True)) == [[Step(0x400A13, b"\x0f\x31")]]


def test_tcg_logs_an_interrupted_instruction_twice():
    begin = "Trace 0: 0x7efdcc000100 [00000000/0000000000400013/0000f0b3/ff062201] \n"
    run = "Trace 0: 0x7efdcc000280 [00000000/0000000000402884/0000f0b3/ff022201] \n"
    stopped = "Stopped execution of TB chain before 0x7efdcc000280 [0000000000402884] \n"
    translated = ["IN: \n", "0x00402884:  \n", "OBJD-T: eb12\n"]
    step = Step(0x402884, b"\xeb\x12")
    log = [begin, *translated, run, stopped, run, begin, run, run]
    assert read_stretches("tcg-icount", log) == [[step], [step, step]]


def functions(line, median, *windows):
    stretch = [step for window in windows for step in (GUEST_NOP, RDTSC, *window, RDTSC)]
    return functions_of_cases(f"INFO: trace x {line}\n", {"x": median}, [stretch], KERNEL)["x"]


def test_each_instruction_has_its_place():
    window = [
        GUEST_NOP,
        *[Step(0xFFFFFFFFA0001004, bytes.fromhex("0f78c3"))] * 4,
        *[HOST_NOP, HOST_NOP, Step(0xFFFFFFFF81000100, RDTSC.code)],
        *[Step(0x7F0000000000, b"\xff\xd0")] * 2,
        Step(0xFFFFFFFF81000200, b"\x90"),
    ]
    assert functions("series=0 12", 12, window) == [
        FunctionCost("vmx_vcpu_run", 4, {"vmread": 4}, "kvm_intel"),
        FunctionCost("schedule", 3),
        FunctionCost("(user space)", 2, {"indirect_branch": 2}),
        FunctionCost("(unknown)", 1),
        FunctionCost("(guest)", 2),
    ]


def test_the_sample_nearest_the_median_is_taken():
    windows = [[HOST_NOP] * length for length in (900, 20, 10)]
    assert functions("series=0 901 21 11", 19, *windows)[0].instructions == 20


def test_a_sample_in_two_parts():
    assert functions("series=1 8", 8, [HOST_NOP] * 30, [HOST_NOP] * 7)[0].instructions == 7


def test_a_trace_that_the_guests_clock_contradicts_is_not_shown():
    assert functions("series=0 15", 15, [HOST_NOP] * 10) is None
    assert functions("series=0 15", 15) is None
    with pytest.raises(KvmeterError, match="marked 1 stretches, but the lab traced 0"):
        functions_of_cases("INFO: trace x series=0 5\n", {"x": 5}, [], KERNEL)


@pytest.mark.parametrize(("option", "cause"), [("--host=native", "a lab"), ("--gdb=1234", "--gdb")])
def test_what_cannot_trace_is_refused_before_anything_is_built(option, cause):
    assert_refused(kvmeter("bench", "--by-function", option), "--by-function", cause)
