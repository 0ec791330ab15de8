# SPDX-License-Identifier: GPL-2.0-or-later
"""Exits by code as a table, as JSON and as CSV."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, fields

from kvmeter.counters.code import Code, CodeRow, by_function
from kvmeter.counters.readings import Reading
from kvmeter.counters.render.as_table import number_text, time_label
from kvmeter.hosts.info import HostInfo
from kvmeter.output.formats import Json, print_rows
from kvmeter.output.terminal import duration, one_line, print_table, print_text

_ROWS = 25
_CALLERS = 3
_COLUMNS = (*(field.name for field in fields(CodeRow)), "exact", "clock")


def caveats(code: Code) -> Iterator[str]:
    if not code.exact:
        yield "These counts are not exact: events were lost or sampled."
    yield from code.notes


def with_callers(row: CodeRow) -> str:
    """For example "db: native_write_msr < lapic_next_deadline"."""
    chain = " < ".join((row.place, *(row.callers or ())[:_CALLERS]))
    return one_line(f"{row.process}: {chain}" if row.process else chain)


def print_code(code: Code, host: HostInfo, per_ns: int | None = None) -> None:
    rows, total = by_function(code.rows), sum(row.count for row in code.rows)
    print_text()
    print_table(
        [
            "per second" if per_ns else "exits",
            "share",
            f"{time_label(host)} each",
            "reason",
            "mode",
            "code",
        ],
        (
            [
                number_text(1e9 * row.count / per_ns if per_ns else row.count),
                f"{row.count / total:.1%}",
                duration(row.time_ns / row.count) if row.time_ns else "n/a",
                row.reason,
                row.mode or "n/a",
                with_callers(row),
            ]
            for row in rows[:_ROWS]
        ),
        left={3, 4, 5},
    )
    if rest := rows[_ROWS:]:
        share = sum(row.count for row in rest) / total
        print_text(f"and {len(rest):,} rarer ones ({share:.1%}), which --format json lists")
    for caveat in caveats(code):
        print_text(one_line(caveat))


def code_json(code: Code | None) -> Json:
    if not code:
        return {}
    notes = (*code.notes, *code.refused)
    return {"code": list(map(asdict, code.rows)), "exact": code.exact, "code_notes": notes}


def print_code_csv(
    code: Code, host: HostInfo, reading: Reading | None = None, with_header: bool = True
) -> None:
    about: Json = {}
    if reading and reading.snapshot:
        about = {"vm": one_line(reading.vm), "unix_time": f"{reading.unix_time:.3f}"}
        about["interval_ns"] = reading.snapshot.interval_ns
    if with_header:
        print_rows([(*_COLUMNS, *about)])
        for caveat in caveats(code):
            print(one_line(f"warning: {caveat}"), file=sys.stderr)
    for row in code.rows:
        # A spreadsheet would round a decimal address.
        address = None if row.address is None else f"{row.address:#x}"
        cells = asdict(row) | {"address": address, "callers": ";".join(row.callers or ())}
        print_rows([(*cells.values(), code.exact, host.clock, *about.values())])
