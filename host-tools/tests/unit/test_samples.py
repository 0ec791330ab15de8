# SPDX-License-Identifier: GPL-2.0-or-later
"""From KVM's samples to callers, in a kernel that is made up here."""

import random
import struct
from types import SimpleNamespace

import pytest
from kvmeter.attribution.callers import MOST_CALLERS, Unwinder
from kvmeter.attribution.memory import UnreadableError
from kvmeter.attribution.orc import Orc
from kvmeter.attribution.samples import Sample, Samples
from kvmeter.attribution.stacks import with_stacks
from kvmeter.attribution.symbols import Symbol, SymbolTable
from kvmeter.counters.code import Code, CodeRow

TEXT, TABLES, STACK = 0xFFFFFFFF81000000, 0xFFFFFFFF82000000, 0xFFFFC90000003000
NAMES = ("vfs_read", "leaf", "saver", "alloca", "entry", "stale")
AT = {name: TEXT + 0x100 * number for number, name in enumerate(NAMES)}
FUNCTIONS = SymbolTable(Symbol(address, 0x100, name) for name, address in AT.items())
# From asm/orc_types.h: ORC_REG_SP, ORC_REG_PREV_SP, ORC_TYPE_CALL and ORC_TYPE_REGS.
NUMBERS = {"6.1": (5, 1, 0, 1), "6.12": (5, 1, 2, 3), "7.3": (3, 8, 2, 3)}
ORC_REG_BP = 4


def kernel_with_orc(version):
    sp, previous_sp, call, regs = NUMBERS[version]
    entries = [
        (8, 0, sp | call << 8),
        (16, 0, sp | call << 8),
        (24, -16, sp | previous_sp << 4 | call << 8),
        (16, -16, ORC_REG_BP | previous_sp << 4 | call << 8),
        (0, 0, sp | regs << 8),
    ]
    size = 4 * len(entries)
    memory = b"".join(struct.pack("<i", TEXT + 0xFC * n - TABLES) for n in range(len(entries)))
    memory += b"".join(struct.pack("<hhH", *entry) for entry in entries)
    bounds = {"start_orc_unwind_ip": 0, "stop_orc_unwind_ip": size, "start_orc_unwind": size}
    data = [Symbol(TABLES + at, 0, f"__{name}", False) for name, at in bounds.items()]
    return SimpleNamespace(
        symbols=SymbolTable([*FUNCTIONS.symbols, *data]),
        modules=list,
        read=lambda address, count: memory[address - TABLES :][:count],
    )


def sample_with(*words):
    stack = struct.pack(f"<{len(words)}Q", *words)
    return Sample(AT["leaf"] + 9, STACK, 0, stack, False, False, None)


CHAIN = sample_with(
    *(AT["stale"] + 5, AT["saver"] + 7),
    # This call is the last instruction of alloca().
    *(AT["vfs_read"], STACK + 48, AT["entry"]),
    *(0, 0, AT["entry"] + 3),
    AT["stale"] + 6,
)


@pytest.mark.parametrize("version", NUMBERS)
def test_orc_gives_the_callers_and_nothing_that_is_left_over(version):
    unwinder = Unwinder(FUNCTIONS.function_at, Orc(kernel_with_orc(version)))
    assert unwinder.callers(CHAIN) == ("saver", "alloca", "entry")
    assert unwinder.callers(CHAIN._replace(stack=CHAIN.stack[:39])) == ("saver",)


def test_without_orc_every_caller_is_marked_as_a_guess():
    def unreadable(*_):
        raise UnreadableError("it is gone")

    kernel = kernel_with_orc("6.12")
    kernel.read = unreadable
    for orc in (None, Orc(kernel)):
        callers = Unwinder(FUNCTIONS.function_at, orc).callers(CHAIN)
        assert callers == ("stale?", "saver?", "entry?", "stale?")


def test_no_stack_and_no_table_makes_the_unwinder_fail():
    chance = random.Random(1)
    for _ in range(300):
        kernel = kernel_with_orc("6.12")
        if chance.random() < 0.5:
            kernel.read = lambda _, count: chance.randbytes(count)
        choices = [*(address + 1 for address in AT.values()), 0, STACK, STACK + 16, 2**64 - 1]
        sample = sample_with(*chance.choices(choices, k=chance.randrange(117)))
        assert len(Unwinder(FUNCTIONS.function_at, Orc(kernel)).callers(sample)) <= MOST_CALLERS


def record(address, process=b"", flags=0, lost=0):
    """struct kvmeter_sample."""
    fields = (0, address, STACK, 0, 0, 512, lost, 0, 0, flags, b"cpuid", process, b"")
    return struct.pack("<5QIIHBB20s16s936s", *fields)


def stacked(rows, *records):
    samples, data = Samples(), b"".join(records)
    for start in range(0, len(data), 1000):
        samples.feed(data[start : start + 1000])
    namer = SimpleNamespace(kernel=None, kernel_function=FUNCTIONS.function_at)
    return with_stacks(Code(rows), samples, namer, ())


def test_an_address_keeps_its_count_and_its_time():
    rows = (CodeRow("cpuid", None, TEXT, 100, 1001, "f"), CodeRow("io", None, TEXT, 5))
    records = (record(TEXT, b"db"), record(TEXT, b"0123456789abcdef"), record(TEXT, flags=1))
    code = stacked(rows, record(TEXT, b"db"), *records)
    assert [(r.count, r.process, r.function, r.l2) for r in code.rows] == [
        (50, "db", "f", False),
        (25, "0123456789abcdef", "f", False),
        (25, None, None, True),
        (5, None, None, False),
    ]
    assert sum(row.time_ns or 0 for row in code.rows) == 1001
    assert "by 4 samples" in code.notes[0]


def test_lost_samples_are_told_of():
    code = stacked((CodeRow("cpuid", None, TEXT, 9),), record(TEXT, b"db", lost=1))
    assert "lost" in code.notes[-1]


def test_a_long_run_keeps_few_samples_and_chooses_them_evenly():
    samples = Samples()
    samples.feed(record(TEXT, b"early") * 15_000 + record(TEXT, b"late") * 5_000)
    kept = samples.places["cpuid", TEXT].kept
    assert len(kept) == 8192
    assert sum(s.process == "late" for s in kept) / len(kept) == pytest.approx(0.25, abs=0.03)
