# SPDX-License-Identifier: GPL-2.0-or-later
"""Verdicts, comparisons, and how each format shows them."""

import csv
import io
from contextlib import redirect_stdout
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kvmeter.counters.snapshot import VcpuCounters
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import lab_info
from kvmeter.suites.comparison import ModeComparison
from kvmeter.suites.logs import append_note, guest_output, log_name
from kvmeter.suites.render.as_csv import print_csv
from kvmeter.suites.render.as_json import results_json
from kvmeter.suites.render.as_junit import junit
from kvmeter.suites.render.as_table import print_comparisons, print_results
from kvmeter.suites.render.as_tap import tap
from kvmeter.suites.results import SuiteResult, SuiteVerdict, judge
from kvmeter.vm.checks import Check, parse_checks, parse_summary
from kvmeter.vm.guest import Ending

HOST = lab_info("amd")
PASSED = SuiteResult("good", SuiteVerdict.PASS, exit_code=0)
FAILED = SuiteResult(
    "bad", SuiteVerdict.FAIL, "why", [Check("PASS", "a"), Check("FAIL", "b")], exit_code=1
)
SKIPPED = SuiteResult("idle", SuiteVerdict.SKIP, "no need")
HUNG = SuiteResult("hung", SuiteVerdict.FAIL, "timeout after 5 s", timed_out=True)
TEXT = st.text(st.sampled_from('#\\\n\r\x1b\x00<&"/.-\u2028\ufffe') | st.characters(codec="utf-8"))


def vcpu(index, **stats):
    exits = {"exits": 100, "exit_io": 30, "exit_cpuid": 60, "exit_hlt": 9, "exit_nmi": 1}
    paging = {
        "observed_cr3": True,
        "cr3_writes": 7,
        "observed_invpcid": False,
        "invpcid_context": 0,
    }
    return VcpuCounters(index, exits | paging | stats)


def printing(console, like=PASSED):
    return replace(like, checks=parse_checks(console), summary=parse_summary(console))


def compare(*runs):
    return ModeComparison("t", dict(zip(("stock", "patched", "trapped"), runs, strict=True)))


def csv_rows(result):
    with redirect_stdout(io.StringIO()) as text:
        print_csv([result])
    return csv.DictReader(text.getvalue().splitlines())


def words_of_row(capsys, name):
    lines = capsys.readouterr().out.splitlines()
    return " ".join(next(line for line in lines if line.startswith(f"{name} ")).split())


def test_only_whole_lines_of_checks_count():
    console = "boot\r\nPASS: a: b\r\nINFO: c\nXFAIL: d\nsaid FAIL: e\nSUMMARY: 2 tests\nFAIL: cu"
    assert parse_checks(console) == [Check("PASS", "a: b"), Check("XFAIL", "d")]


@pytest.mark.parametrize(
    ("ending", "code", "console", "verdict", "reason"),
    [
        (Ending.EXIT, 0, "FAIL: the code decides\n", "pass", ""),
        (Ending.EXIT, 1, "XPASS: a\nKFAIL: b\nFAIL: c\n", "fail", "2 of 3 checks failed"),
        (Ending.EXIT, 5, "PASS: a\n", "fail", "code 5"),
        (Ending.EXIT, 38, "SKIP: no PKU\n", "skip", "no PKU"),
        (Ending.EXIT, 38, "", "skip", "no checks"),
        (Ending.EXIT, 63, "", "fail", "aborted"),
        (Ending.EXIT, None, "PASS: a\n", "fail", "powered off"),
        (Ending.RESET, None, "PASS: a\n", "fail", "triple fault"),
    ],
)
def test_the_exit_code_decides(ending, code, console, verdict, reason):
    judged = judge(ending, code, parse_checks(console))
    assert judged[0] == verdict
    assert reason in judged[1]


def test_numbers_in_a_check_are_no_difference():
    numbers = ("12 at 0xff at 3fa0", "-7 at 0x1 at ffffffff", "900 at 0xA at 12")
    same = compare(*(printing(f"PASS: took {text}\n") for text in numbers))
    assert (same.agreement, same.verdict, same.compared_checks) == ("same", "pass", 1)


def test_failing_alike_is_agreement_and_being_skipped_is_not():
    assert compare(FAILED, FAILED, FAILED).verdict == "pass"
    assert compare(SKIPPED, SKIPPED, SKIPPED).verdict == "skip"
    assert compare(PASSED, PASSED, SKIPPED).verdict == "fail"


def test_checks_that_trade_results_differ_though_the_totals_agree():
    stock = printing("PASS: bit 1\nFAIL: bit 2\n", FAILED)
    assert compare(stock, stock, printing("FAIL: bit 1\nPASS: bit 2\n", FAILED)).details == [
        "bit 1: stock PASS, patched PASS, trapped FAIL",
        "bit 2: stock FAIL, patched FAIL, trapped PASS",
    ]


def test_a_missing_check_differs_and_does_not_shift_the_rest():
    whole, short = printing("PASS: one\nSKIP: two\nPASS: six\n"), printing("PASS: one\nPASS: six\n")
    assert compare(whole, short, whole).details == ["two: stock SKIP, patched absent, trapped SKIP"]


@pytest.mark.parametrize(
    "like", [HUNG, SuiteResult("lost", SuiteVerdict.FAIL, "QEMU died", broken=True)]
)
def test_runs_that_were_cut_short_are_compared_as_far_as_they_got(like):
    far, near = printing("PASS: one\nPASS: two\n", like), printing("PASS: one\n", like)
    unfinished = compare(far, far, near)
    assert (unfinished.agreement, unfinished.verdict) == ("unfinished", "skip")
    assert compare(far, far, printing("FAIL: one\n", like)).agreement == "differs"


def test_checks_that_pass_in_silence_are_compared_by_their_number():
    nine, eight = printing("SUMMARY: 9 tests\r\n"), printing("SUMMARY: 8 tests\r\n")
    assert compare(nine, nine, eight).details == [
        "the summary: stock 9 tests, patched 9 tests, trapped 8 tests"
    ]


def test_a_hang_in_one_mode_differs():
    assert compare(PASSED, PASSED, HUNG).details == [
        "the ending: stock pass (exit code 0), patched pass (exit code 0), trapped timeout"
    ]


def test_counters_are_summed_and_the_unobserved_are_not_zero(capsys):
    result = replace(PASSED, vcpus=[vcpu(0), vcpu(1)])
    print_results([result], HOST)
    assert words_of_row(capsys, "good") == "good pass cpuid 120, io 60, hlt 18 0 200 14 n/a"
    counters = results_json([result], HOST)["tests"][0]["counters"]
    assert (counters["cr3_writes"], counters["invpcid_context"]) == (14, None)
    [row] = csv_rows(result)
    assert (row["cr3_writes"], row["invpcid_context"]) == ("14", "")


def test_a_partial_count_says_so(capsys):
    result = replace(PASSED, vcpus=[vcpu(0), vcpu(1, observed_cr3=False)])
    print_results([result], HOST)
    assert words_of_row(capsys, "good").endswith(" *7 n/a")
    assert results_json([result], HOST)["tests"][0]["coverage"]["cr3"] == "partial"
    [row] = csv_rows(result)
    assert row["coverage_cr3"] == "partial"


def test_a_stock_kvm_has_no_reasons_to_show(capsys):
    print_results([replace(PASSED, vcpus=[VcpuCounters(0, {"exits": 5})])], HOST)
    assert words_of_row(capsys, "good") == "good pass n/a 0 5 n/a n/a"


def test_a_comparison_shows_each_mode(capsys):
    comparison = compare(PASSED, SKIPPED, HUNG)
    print_comparisons([comparison], HOST)
    assert words_of_row(capsys, "t") == "t pass skip timeout differs"
    [difference] = results_json([comparison], HOST)["tests"][0]["differences"]
    assert (difference["what"], difference["trapped"]) == ("the ending", "timeout")
    rows = csv_rows(comparison)
    assert [(row["mode"], row["verdict"]) for row in rows] == [
        ("stock", "pass"),
        ("patched", "skip"),
        ("trapped", "fail"),
    ]


def test_tap():
    assert tap([PASSED, replace(FAILED, name="bad # TODO"), SKIPPED]).splitlines() == [
        *("TAP version 13", "1..3", "ok 1 - good"),
        *("not ok 2 - bad \\# TODO", "# why", "# FAIL: b"),
        "ok 3 - idle # SKIP no need",
    ]


def test_junit():
    [suite] = ElementTree.fromstring(junit([PASSED, FAILED, SKIPPED], HOST))
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert [(case.get("name"), [(c.tag, c.get("message")) for c in case]) for case in suite] == [
        ("good", []),
        ("bad", [("failure", "why")]),
        ("idle", [("skipped", "no need")]),
    ]


@given(TEXT)
def test_no_text_breaks_out_of_tap_xml_or_csv(text):
    result = SuiteResult(text, SuiteVerdict.FAIL, text, [Check("FAIL", text)])
    assert [line[0] for line in tap([result]).splitlines()] == ["T", "1", "n", "#", "#"]
    assert len(list(ElementTree.fromstring(junit([result], HOST)).iter())) == 4
    [row] = csv_rows(result)
    assert not row["name"].startswith(("=", "+", "-", "@")) or float(row["name"]) <= 0


def test_text_is_neither_markup_nor_an_escape_in_a_table(capsys):
    print_results([SuiteResult("[bold]x\x1b[2J", SuiteVerdict.FAIL, "a\rb\nc")], HOST)
    assert "[bold]x\\x1b[2J: a\\rb\\nc" in capsys.readouterr().out.splitlines()


@given(st.sets(TEXT.filter(bool)))
def test_each_name_has_a_plain_log_file_of_its_own(names):
    names |= {"../up", "..%2Fup", "%2E.%2Fup", "x" * 300, "x" * 301}
    files = {log_name(name) for name in names}
    assert len(files) == len(names)
    assert all("/" not in f and f[0] not in ".-" and len(f.encode()) < 256 for f in files)


def test_a_note_starts_on_a_line_of_its_own(tmp_path):
    (log := tmp_path / "log").write_text("PASS: cut sh")
    append_note(log, "one")
    append_note(log, "two")
    assert log.read_text() == "PASS: cut sh\nkvmeter: one\nkvmeter: two\n"


@pytest.mark.parametrize(
    ("line", "times"), [(b"PASS:\n", 1_000_000), (b"x" * 1024, 128 << 10)], ids=["lines", "bytes"]
)
def test_a_guest_cannot_fill_the_disk_with_its_log(tmp_path, line, times):
    with guest_output(log := tmp_path / "log") as write:
        write(line * times)
        with pytest.raises(KvmeterError, match="more than 1,000,000 lines or 128 MiB"):
            write(line)
    assert log.stat().st_size == len(line) * times
    log.unlink()
