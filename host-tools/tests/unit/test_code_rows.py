# SPDX-License-Identifier: GPL-2.0-or-later
"""Exits by code without a lab: the sums, the fit of symbols, and what is printed."""

import csv
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kvmeter.attribution.flame import Flames, folded_stacks
from kvmeter.attribution.naming import Namer
from kvmeter.attribution.symbol_files import Placement, SymbolFile, listed_symbols, read_symbols
from kvmeter.attribution.symbols import Symbol, SymbolTable
from kvmeter.counters.code import Code, CodeRow, Mode
from kvmeter.counters.readings import Reading
from kvmeter.counters.snapshot import Snapshot, VcpuCounters
from kvmeter.counters.sources import bpf_code, code_tally
from kvmeter.counters.sources.recording import recorder
from kvmeter.doctor.diagnosis import diagnose
from kvmeter.doctor.evidence.case import Case
from kvmeter.doctor.evidence.snapshots import from_snapshot
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import UNKNOWN_HOST
from kvmeter.monitor.top_screen import Screen, View
from simulated_qemu import SimulatedVm, serving
from support import assert_refused, kvmeter

TEXT, SLIDE, MODULE = 0xFFFFFFFF81000000, 0x1A400000, 0xFFFFFFFFC0123000
CPUID, OUT, NOP = b"\x0f\xa2", b"\xee", b"\x90"
KERNEL = {"_stext": 0, "native_write_msr": 0x100, "probe_cpu": 0x120, "filler": 0x200}
KERNEL |= {"pv_native_safe_halt": 0x900000, "_etext": 0x900020}


def exits(*sites):
    def mode(address):
        return Mode.KERNEL if address >> 63 else Mode.USER

    return Code(tuple(CodeRow(reason, mode(address), address, 7) for reason, address in sites))


def names(code):
    return [row.function for row in code.rows]


def listing(symbols, base=TEXT):
    return "".join(f"{base + offset:016x} T {name}\n" for name, offset in symbols.items())


def saved(tmp_path, text, encoding="utf-8"):
    (tmp_path / "System.map").write_text(text, encoding)
    return read_symbols(tmp_path / "System.map")


RUNNING = exits(
    ("msr_write", TEXT + SLIDE + 0x104),
    ("cpuid", TEXT + SLIDE + 0x130),
    ("hlt", TEXT + SLIDE + 0x90000E),
    ("io", MODULE + 3),
)
NAMES = ["native_write_msr", "probe_cpu", "pv_native_safe_halt"]
MODULE_LINES = f"{MODULE:x} t poll_card\t[card]\n{MODULE + 64:x} t other\t[card]\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_system_map_is_moved_as_kaslr_has_moved_the_kernel(tmp_path, encoding):
    file = saved(tmp_path, listing(KERNEL).replace("\n", " \r\n"), encoding)
    assert names(Namer([file]).named(RUNNING)) == [*NAMES, None]


@pytest.mark.parametrize(("slide", "in_module"), [(SLIDE, "poll_card"), (0x200000, None)])
def test_kallsyms_names_modules_only_in_its_own_boot(tmp_path, slide, in_module):
    file = saved(tmp_path, listing(KERNEL, TEXT + slide) + MODULE_LINES)
    assert names(Namer([file]).named(RUNNING)) == [*NAMES, in_module]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pv_native_safe_halt": 0x900040, "_etext": 0x900060}, "another build"),
        ({"native_write_msr": 0x80, "probe_cpu": 0xA0, "_etext": 0x900001}, "no exit shows"),
    ],
)
def test_the_map_of_another_build_is_refused(tmp_path, change, cause):
    code = Namer([saved(tmp_path, listing(KERNEL | change))]).named(RUNNING)
    assert names(code) == [None] * 4
    assert cause in code.refused[0]


def elf(name, base, functions, placement=Placement.FIXED):
    """Each function takes 32 bytes, and has its instruction 4 bytes in."""
    table = SymbolTable(Symbol(base + 32 * n, 32, name) for n, name in enumerate(functions))
    text = b"".join((4 * NOP + code).ljust(32, b"\xcc") for code in functions.values())
    return SymbolFile(Path(name), table, placement, {base: text})


@pytest.mark.parametrize(("code", "expected"), [(CPUID, "anything"), (OUT, None)])
def test_a_vmlinux_is_placed_by_its_instructions(code, expected):
    file = elf("vmlinux", TEXT, {"anything": code, "next": NOP})
    named = Namer([file]).named(exits(("cpuid", TEXT + SLIDE + 4)))
    assert (names(named), bool(named.refused)) == ([expected], not expected)


def test_programs_at_the_same_addresses_are_told_apart_or_left_unnamed():
    db = elf("db", 0x401000, {"db_cpuid": CPUID, "db_port": OUT, "db_same": CPUID})
    web = elf("web", 0x401000, {"web_port": OUT, "web_idle": NOP, "web_same": CPUID})
    sites = [("cpuid", 0x401004), ("io", 0x401004), ("cpuid", 0x401044)]
    code = exits(*sites, ("external_interrupt", 0x401024), ("hlt", TEXT))
    assert names(Namer([db, web]).named(code)) == ["db_cpuid", "web_port", None, None, None]


def test_a_movable_program_is_found_in_each_process_that_runs_it():
    file = elf("db", 0x1100, {"spin": CPUID, "poke": OUT}, Placement.MOVABLE_PROGRAM)
    first, second, loader = 0x55D0AA000000, 0x5600BB003000, 0x7F11CC000000
    sites = [("cpuid", base + 0x1104) for base in (first, second, loader)]
    code = exits(*sites, ("io", first + 0x1124), ("cpuid", first + 0x1105))
    assert names(Namer([file]).named(code)) == ["spin", "spin", None, "poke", None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"0000000000000000 T _stext\n0000000000000000 t other\n", "as root"),
        (b"ffffffff81000000 T _stext\nnonsense\n", "line 2"),
        (b"ffffffffffffffff B The real System.map is in another package\n", "lists no function"),
        (b"", "lists no function"),
        (bytes(0x202) + b"HdrS", "bzImage"),
        (b"\x7fELF\x02\x01" + bytes(9), "damaged"),
    ],
)
def test_a_file_that_has_no_symbols_is_refused_before_anything_runs(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    assert_refused(kvmeter("stat", "--interval=1", "--symbols", tmp_path / "file"), cause)


@given(st.text("0f \t[]Tt_\n\x1b", max_size=80), st.integers(0, 2**64))
def test_any_list_is_read_or_refused(text, address):
    with suppress(KvmeterError):
        found = SymbolTable(listed_symbols("list", f"00000000 T {text}")).function_at(address)
        assert not found or found.address <= address


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("stat --by-code", "add --interval"),
        ("stat --interval 1 --flame exits.svg", ".html or .folded"),
        ("stat --interval 1 --flame absent/exits.html", "cannot be written"),
        ("stat --qmp vm --interval 0.01 --by-code", "not a process of this machine"),
        ("stat --qmp vm --interval 0.01 --by-code --no-bpf --no-perf", "takes BPF or perf"),
        ("doctor --guest-memory --host-info /proc/cpuinfo", "for a running VM"),
    ],
)
def test_what_cannot_work_is_refused(short_path, arguments, cause):
    with serving(SimulatedVm(), short_path / "vm"):
        assert_refused(kvmeter(*arguments.split(), cwd=short_path), cause)


def test_bpf_s_entries_give_modes_and_what_was_replaced():
    intel, total, early, l2 = 1, 2, 4, 8
    entries = [
        (0, 10, 0, intel | total, 100, 1000),
        (0x401000, 10, 0, intel, 50, 500),
        (0xF1000, 10, 0, intel | early, 20, 200),
        (TEXT, 10, 0, intel, 15, 150),
        (0x401000, 10, 0, intel | l2, 10, 100),
        (0, 28, 3, intel | total, 2, 9),
        (0x1000, 28, 3, intel | early, 2, 9),
    ]
    code = bpf_code.code_from(b"".join(bpf_code.ENTRY.pack(*e) for e in entries), since_boot=True)
    assert [(r.reason, r.mode, r.place, r.count, r.time_ns) for r in code.rows] == [
        ("cpuid", "user", "0x401000", 50, 500),
        ("cpuid", None, "0xf1000", 20, 200),
        ("cpuid", "kernel", f"{TEXT:#x}", 15, 150),
        ("cpuid", None, "0x401000 in L2", 10, 100),
        ("cpuid", None, "other", 5, 50),
        ("cr3_write", "kernel", "0x1000", 2, 9),
    ]


def test_perf_s_sums_stay_bounded_and_whole_and_say_when_events_were_lost(monkeypatch):
    monkeypatch.setattr(code_tally, "KEPT_SITES", 10)
    tally = code_tally.CodeTally()
    handlers = {name: handler for name, (_, handler) in tally.subscriptions.items()}
    for n in range(1000):
        handlers["kvm_exit"](77, 10 * n, TEXT if n % 2 else n, 10, 1, 0, 0)
        if n % 4 == 1:
            handlers["kvm_nested_vmexit"](77, 10 * n)
        handlers["kvm_entry"](77, 10 * n + 3, 0)
    rows = tally.code().rows
    assert len(rows) <= 21
    assert (sum(row.count for row in rows), sum(row.time_ns for row in rows)) == (1000, 3000)
    assert {(row.l2, row.count) for row in rows if row.address == TEXT} == {
        (False, 250),
        (True, 250),
    }
    assert tally.code().exact
    tally.lose(3)
    assert not tally.code().exact


HOSTILE = "=x;<b>\x1b[2J\n"
STORM = Code(
    (
        CodeRow("cpuid", Mode.USER, 0x401004, 60_000, 10**6, "probe_cpu", "db"),
        CodeRow("cpuid", Mode.USER, 0x401008, 30_000, 10**6, "probe_cpu", "db"),
        CodeRow("io", Mode.KERNEL, TEXT, 10_000, 10**7, HOSTILE, None, "web", ("near", "far")),
    ),
    exact=False,
)


def snapshot(code, **stats):
    stats = stats or {"exits": 100_000, "exit_cpuid": 90_000, "exit_io": 10_000}
    return Snapshot(UNKNOWN_HOST, (VcpuCounters(0, stats),), "1", 0, 10**9, code=code)


def test_each_format_keeps_names_as_text_and_says_that_counts_are_not_exact(tmp_path):
    with recorder(path := tmp_path / "recording", False) as record:
        record(Reading("web", snapshot(STORM)))
    table, as_json, as_csv = (
        kvmeter("stat", "--replay", path, "--format", form).stdout
        for form in ("table", "json", "csv")
    )
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert "90,000 90.0% 22 ns cpuid user probe_cpu [db]" in lines
    assert r"10,000 10.0% 1.0 us io kernel web: =x;<b>\x1b[2J\n < near < far" in lines
    assert "not exact" in table
    shown = json.loads(as_json)
    assert (shown["exact"], shown["code"][0]["address"], shown["code"][0]["process"]) == (
        False,
        0x401004,
        None,
    )
    last = list(csv.DictReader(as_csv.splitlines(keepends=True)))[-1]
    assert (last["function"][:3], last["address"], last["exact"]) == ("'=x", f"{TEXT:#x}", "False")


def test_folded_stacks_add_up_over_intervals(tmp_path):
    flames = Flames([tmp_path / "exits.folded"])
    for _ in range(2):
        flames.add(STORM, "web", UNKNOWN_HOST)
    assert (tmp_path / "exits.folded").read_text().splitlines() == [
        "user;probe_cpu [db];cpuid 180000",
        r"web;kernel;far;near;=x:<b>\x1b[2J\n;io 20000",
    ]
    assert folded_stacks(STORM.rows, by_time=True).startswith("user;probe_cpu [db];cpuid 2000000\n")


def test_top_goes_from_a_reason_to_its_code():
    def shown(view, code=STORM):
        screen = Screen({"web": Reading("web", snapshot(code))}, view)
        lines = [text for text, _ in screen.lines(80, 24)]
        assert all(len(line) == 80 and line.isprintable() for line in lines)
        return screen, [" ".join(line.split()) for line in lines]

    screen, lines = shown(shown(View(), None)[0].step_reason())
    assert "probe_cpu [db] cpuid user 90.0k 22 ns" in lines
    assert not any(" io " in line for line in lines)
    assert screen.step_reason().reason == "io"
    assert "measuring" in shown(View(by_code=True), None)[1]


def test_doctor_names_the_code_of_a_storm_and_offers_to_find_it():
    def findings(code, **stats):
        activity = from_snapshot("web", snapshot(None, **stats))
        return diagnose(Case(activities=(activity,), running=True, code=code)).findings

    (named,) = findings(STORM)
    assert named.evidence[-1].endswith(": probe_cpu [db] (cpuid, 100%).")
    (unexplained,) = findings(None, exits=900_000, exit_io=900_000)
    assert unexplained.id == "exit-storm"
    assert "--by-code" in unexplained.advice[-1]
