# SPDX-License-Identifier: GPL-2.0-or-later
"""What top shows, as lines of text: the VMs, and below them one VM's vCPUs and exit reasons."""

import textwrap
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

from kvmeter.counters import names
from kvmeter.counters.code import by_function
from kvmeter.counters.readings import Reading
from kvmeter.counters.render.code import caveats, with_callers
from kvmeter.counters.snapshot import CONTENTION, Access, Coverage, Snapshot
from kvmeter.monitor.printer import unseen_text
from kvmeter.output.terminal import duration, one_line, printable, table_lines

SORT_KEYS = ("exits", "time", "name", "wait")
SMALLEST = (60, 12)
_KEYS = "q quit  c code  s sort  r reverse  up/down VM  left/right vCPU"
_CODE_KEYS = "q quit  c back  s sort  r reverse  up/down VM  n next reason"
_SHARES = ("handling", "cpu", "wait", "quota")
_LEGEND = "Shares are of one host CPU, so the sum over a VM's vCPUs can pass 100%."
# The width that the columns of a VM take, apart from its name.
_VM_COLUMNS = 68
Readings = Mapping[str, Reading | None]


class Style(Enum):
    PLAIN = auto()
    HEADING = auto()
    CHOSEN = auto()


Line = tuple[str, Style]


@dataclass(frozen=True)
class View:
    sort: str = "exits"
    reverse: bool = False
    # The VM whose details are shown, and the vCPU whose reasons are. None: the first; all.
    vm: str | None = None
    vcpu: int | None = None
    # Whether the details are the guest's code, and for which reason. None: for all.
    by_code: bool = False
    reason: str | None = None


@dataclass(frozen=True)
class _Row:
    """A VM, a vCPU or a reason. None is "not observed"."""

    name: str | int
    exits: float | None
    time: float | None
    wait: float | None = None


def _sorted(rows: Iterable[_Row], view: View) -> list[_Row]:
    by_name = sorted(rows, key=lambda row: row.name)
    if view.sort == "name":
        return by_name[::-1] if view.reverse else by_name

    def order(row: _Row) -> tuple[bool, bool, float]:
        wanted = {"exits": row.exits, "time": row.time, "wait": row.wait}[view.sort]
        value = row.exits if wanted is None else wanted
        return value is None, wanted is None, (value or 0) * (1 if view.reverse else -1)

    return sorted(by_name, key=order)


def _rate(value: float | None) -> str:
    if value is None:
        return "n/a"
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 10 * size:
            return f"{value / size:.1f}{unit}"
    return f"{value:.1f}" if 0 < value < 10 else f"{value:.0f}"


def _partial(snapshot: Snapshot, group: str) -> str:
    states = {vcpu.coverage(group) for vcpu in snapshot.vcpus}
    return "*" if Coverage.PARTIAL in states or len(states) > 1 else ""


def _share(ns_per_second: float | None) -> str:
    return "n/a" if ns_per_second is None else f"{ns_per_second / 1e7:.1f}%"


def _shares(row: _Row, snapshot: Snapshot) -> list[str]:
    """The cells under _SHARES."""
    star = "" if row.time is None else _partial(snapshot, "timing")
    return [star + _share(row.time), *(_share(snapshot.rate(name)) for name in CONTENTION)]


def _fit(text: str, width: int) -> str:
    """A name that is too long loses its middle, since sockets differ at either end."""
    text = " ".join(printable(text).split())
    if cell_len(text) > width:
        tail = text[-(width // 2) :]
        while cell_len(tail) > width // 2:
            tail = tail[1:]
        text = set_cell_size(text, width - cell_len(tail) - 1) + "~" + tail
    return set_cell_size(text, width)


def _reasons(snapshot: Snapshot) -> list[_Row]:
    counters = {name for vcpu in snapshot.vcpus for name in vcpu.exit_reasons}
    rows = [
        _Row(name.removeprefix("exit_"), rate, snapshot.rate(f"{name}_ns"))
        for name in counters or names.STOCK_EXITS
        if (rate := snapshot.rate(name))
    ]
    # A stock KVM's classes overlap, so at least this many exits are in none of them.
    rest = (snapshot.rate("exits") or 0) - sum(row.exits or 0 for row in rows)
    return [*rows, _Row("unclassified", rest, None)] if not counters and rest > 0 else rows


def _subsets(snapshot: Snapshot) -> list[_Row]:
    labels = {name: name for name in names.SUBSETS} | {"pf_emulate": "faults for devices"}
    return [_Row(label, rate, None) for n, label in labels.items() if (rate := snapshot.rate(n))]


def _totals(name: str | int, snapshot: Snapshot | None) -> _Row:
    if not snapshot:
        return _Row(name, None, None)
    time = None
    if "times" not in snapshot.unseen:
        # An exit is charged when it ends, though it may have begun before the interval.
        time = min(sum(row.time or 0 for row in _reasons(snapshot)), 1e9 * len(snapshot.vcpus))
    return _Row(name, snapshot.rate("exits"), time, snapshot.rate("run_delay_ns"))


def _label(access: Access) -> str:
    return f"{access.name} {access.meaning}" if access.meaning else access.name


def _only(snapshot: Snapshot, index: int) -> Snapshot:
    return replace(snapshot, vcpus=tuple(vcpu for vcpu in snapshot.vcpus if vcpu.index == index))


def _table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    room: int,
    left: Container[int],
    keep: int = 0,
) -> list[str]:
    """The header, and as many rows as there is room for, with the row `keep` among them."""
    more = [f"  and {len(rows) - room + 1} more"] if len(rows) > room else []
    if more:
        first = max(0, keep - room + 2)
        rows = rows[first : first + room - 1]
    heading, _, *lines = table_lines(header, rows, left, gap=" ")
    return [heading, *lines, *more]


class Screen:
    def __init__(self, readings: Readings, view: View, doubt: str | None = None) -> None:
        """`doubt` says why there may be more VMs than these."""
        self._readings, self._doubt = readings, doubt
        rows = (_totals(name, r.snapshot if r else None) for name, r in readings.items())
        self._vms = _sorted(rows, view)
        self._order = [str(row.name) for row in self._vms]
        self.vm = view.vm if view.vm in readings else next(iter(self._order), None)
        reading = readings.get(self.vm or "")
        self._snapshot = reading.snapshot if reading else None
        self._vcpus: list[_Row] = []
        if snapshot := self._snapshot:
            each = (_totals(v.index, replace(snapshot, vcpus=(v,))) for v in snapshot.vcpus)
            self._vcpus = _sorted(each, view)
        has_vcpu = any(row.name == view.vcpu for row in self._vcpus)
        self._view = view if has_vcpu else replace(view, vcpu=None)

    def step_vm(self, step: int) -> View:
        if self.vm is None:
            return self._view
        place = min(max(self._order.index(self.vm) + step, 0), len(self._order) - 1)
        return replace(self._view, vm=self._order[place], vcpu=None)

    def step_vcpu(self, step: int) -> View:
        choices = [None, *sorted(int(row.name) for row in self._vcpus)]
        place = (choices.index(self._view.vcpu) + step) % len(choices)
        return replace(self._view, vm=self.vm, vcpu=choices[place])

    def step_reason(self) -> View:
        """To the code of the next reason, from the commonest down."""
        snapshot, reason = self._snapshot, self._view.reason
        counts: Counter[str] = Counter()
        if snapshot and snapshot.code:
            for row in snapshot.code.rows:
                counts[row.reason] += row.count
        elif snapshot and "reasons" not in snapshot.unseen:
            counts.update({str(row.name): round(row.exits or 0) for row in _reasons(snapshot)})
        choices = [None, *(name for name, _ in counts.most_common()), None]
        following = choices[choices.index(reason if reason in counts else None) + 1]
        return replace(self._view, vm=self.vm, by_code=True, reason=following)

    def _vm_row(self, row: _Row, name_width: int) -> list[str]:
        reading = self._readings[str(row.name)]
        name = f"{'>' if row.name == self.vm else ' '}{_fit(str(row.name), name_width)}"
        if not reading or not (snapshot := reading.snapshot):
            return [name, "down" if reading else "measuring"]
        reasons = _sorted(_reasons(snapshot), View())
        return [
            *(name, str(len(snapshot.vcpus)), _rate(row.exits), *_shares(row, snapshot)),
            _partial(snapshot, "cr3") + _rate(snapshot.rate("cr3_writes")),
            # A lab's seconds are not real ones, and that goes for its rates too.
            "EMULATED" if snapshot.host.emulated else snapshot.host.clock,
            str(reasons[0].name) if reasons else "",
        ]

    def _vcpu_pane(self, snapshot: Snapshot, room: int) -> list[str]:
        chosen = self._view.vcpu
        rows = [
            [
                f"{'>' if row.name == chosen else ' '}{row.name:>4}",
                _rate(row.exits),
                *_shares(row, _only(snapshot, int(row.name)))[:3],
            ]
            for row in self._vcpus
        ]
        keep = next((n for n, row in enumerate(self._vcpus) if row.name == chosen), 0)
        return _table(["vCPU", "exits/s", *_SHARES[:3]], rows, room - 1, (), keep)

    def _reason_pane(self, snapshot: Snapshot, room: int, width: int) -> list[str]:
        if (chosen := self._view.vcpu) is not None:
            snapshot = _only(snapshot, chosen)
        is_timed = not _partial(snapshot, "timing")

        def each(row: _Row) -> str:
            return duration(row.time / row.exits) if is_timed and row.time and row.exits else "n/a"

        def table(title: str, rows: Iterable[_Row], room: int) -> list[str]:
            cells = [
                [_fit(str(row.name), min(width - 18, 40)), _rate(row.exits), f"{each(row):>9}"]
                for row in _sorted(rows, self._view)
            ]
            return _table([title, "exits/s", "each"], cells, room - 1, {0})

        scale = 1e9 / (snapshot.interval_ns or 1)
        # These rows cut across the reasons, so they stand below them.
        details = _subsets(snapshot) + [
            _Row(_label(access), access.count * scale, (access.time_ns or 0) * scale)
            for access in snapshot.accesses or ()
        ]
        title = "class" if "reasons" in snapshot.unseen else "reason"
        title += "" if chosen is None else f" (vCPU {chosen})"
        kept_for_details = min(len(details) + 1, room // 3) if details else 0
        pane = table(title, _reasons(snapshot), room - kept_for_details)
        if details and room - len(pane) > 1:
            pane += ["", *table("", details, room - len(pane))[1:]]
        return pane

    def _code_pane(self, snapshot: Snapshot, room: int, width: int) -> list[str]:
        title = f"code behind {self._view.reason or 'all reasons'}"
        if not snapshot.code:
            return [title, "  measuring"]
        scale = 1e9 / (snapshot.interval_ns or 1)
        shown = [
            r for r in by_function(snapshot.code.rows) if self._view.reason in (None, r.reason)
        ]
        rows = {
            _Row(
                f"{with_callers(r)} {r.reason} {r.mode}", r.count * scale, (r.time_ns or 0) * scale
            ): r
            for r in shown
        }
        cells = [
            [
                _fit(with_callers(code), min(width - 46, 80)),
                code.reason,
                code.mode or "n/a",
                _rate(row.exits),
                duration(code.time_ns / code.count) if code.time_ns else "n/a",
            ]
            for row in _sorted(rows, self._view)
            if (code := rows[row])
        ]
        return _table([title, "reason", "mode", "exits/s", "each"], cells, room - 1, {0, 1, 2})

    def _counter_panes(self, snapshot: Snapshot, room: int, width: int) -> list[str]:
        vcpus = self._vcpu_pane(snapshot, room)
        indent = max(map(len, vcpus)) + 2
        panes = zip_longest(vcpus, self._reason_pane(snapshot, room, width - indent), fillvalue="")
        return [f"{left:<{indent}}{right}" for left, right in panes]

    def _details(self, width: int, room: int) -> list[Line]:
        reading = self._readings.get(self.vm or "")
        if not reading or not (snapshot := self._snapshot):
            text = printable(reading.error or "") if reading else ""
            return [(line, Style.PLAIN) for line in textwrap.wrap(text, width)]
        notes = [*snapshot.warnings]
        notes += [f"Not seen: {unseen}."] if (unseen := unseen_text(snapshot)) else []
        notes += (
            ["*: only in part."] if any(_partial(snapshot, g) for g in ("timing", "cr3")) else []
        )
        if self._view.by_code and (code := snapshot.code):
            notes = [
                *(f"{refusal}." for refusal in code.refused),
                *caveats(code),
                *snapshot.warnings,
            ]
        footer = textwrap.wrap(printable(" ".join(notes)), width, max_lines=max(room // 4, 1))
        room -= 1 + len(footer)
        pane = self._code_pane if self._view.by_code else self._counter_panes
        heading, *rows = pane(snapshot, room, width)
        rows += [""] * (room - 1 - len(rows))
        source = f"Source: {' + '.join(snapshot.sources)}, on {snapshot.host.description}"
        return [
            (one_line(source), Style.PLAIN),
            (heading, Style.HEADING),
            *((line, Style.PLAIN) for line in (*rows, *footer)),
        ]

    def lines(self, width: int, height: int) -> list[Line]:
        """No more than `height` of them, and none wider than `width`."""
        if width < SMALLEST[0] or height < SMALLEST[1]:
            text = f"top needs {SMALLEST[0]} columns and {SMALLEST[1]} rows; q quits"
            return [(line, Style.PLAIN) for line in textwrap.wrap(text, max(width, 1))][:height]
        longest = max(map(cell_len, self._order), default=0)
        name_width = min(max(longest, 3), max(width - _VM_COLUMNS, 12))
        order = f"by {self._view.sort}{', reversed' if self._view.reverse else ''}"
        heading, *vms = _table(
            [" VM", "vCPUs", "exits/s", *_SHARES, "CR3/s", "clock", "most exits"],
            [self._vm_row(row, name_width) for row in self._vms],
            max((height - 4) // 3, 2),
            {0, 8, 9},
            self._order.index(self.vm) if self.vm else 0,
        )
        vms = vms or ["  no VM was found" if self._doubt else "  no VM is running"]
        lines = [
            (f"{order:<18}{_CODE_KEYS if self._view.by_code else _KEYS}", Style.PLAIN),
            (heading, Style.HEADING),
            *((line, Style.CHOSEN if line.startswith(">") else Style.PLAIN) for line in vms),
            (_LEGEND if self._vms else "", Style.PLAIN),
            (one_line(self._doubt or ""), Style.PLAIN),
        ]
        lines += self._details(width, height - len(lines))
        return [(set_cell_size(text, width), style) for text, style in lines[:height]]
