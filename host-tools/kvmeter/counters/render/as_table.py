# SPDX-License-Identifier: GPL-2.0-or-later
"""Counters as tables: a row for each counter, a column for each vCPU."""

from collections.abc import Sequence

from kvmeter.counters import names
from kvmeter.counters.snapshot import CONTENTION, Coverage, Regions, Snapshot, VcpuCounters
from kvmeter.hosts.info import HostInfo
from kvmeter.model.histograms import percentile_bounds
from kvmeter.output.terminal import duration, one_line, print_table, print_text

Vcpus = Sequence[VcpuCounters]
_COLUMNS = 4
_ACCESS_ROWS = 15
_EVENTS = {"cr3": "CR3 writes", "invpcid": "INVPCIDs", "invlpg": "INVLPGs"}


def _total(vcpus: Vcpus, name: str) -> int:
    return sum(vcpu.counter(name) or 0 for vcpu in vcpus)


def number_text(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.2g}" if 0 < value < 10 else f"{value:,.0f}"


def cell(vcpus: Vcpus, name: str, per_ns: int | None = None) -> str:
    """The sum over some vCPUs, starred if it misses some of them or some of the time.

    With `per_ns`, the time that the counters cover, it is per second.
    """
    if all(vcpu.counter(name) is None for vcpu in vcpus):
        return "n/a"
    group = names.GROUP_OF.get(name)
    partial = group and any(vcpu.coverage(group) is not Coverage.FULL for vcpu in vcpus)
    total = sum(vcpu.rate(name, per_ns) or 0.0 for vcpu in vcpus) if per_ns else _total(vcpus, name)
    return ("*" if partial else "") + (
        duration(total) if name.endswith("_ns") else number_text(total)
    )


def _busiest(vcpus: Vcpus, candidates: Sequence[str]) -> list[str]:
    return sorted((n for n in candidates if _total(vcpus, n)), key=lambda n: -_total(vcpus, n))


def _print_rows(
    title: str, vcpus: Vcpus, rows: Sequence[tuple[str, str] | None], per_ns: int | None
) -> None:
    """Each row is a label and a counter."""
    columns = [(f"vCPU {v.index}" + ("" if v.exact else " (approx.)"), [v]) for v in vcpus]
    if len(vcpus) > 1:
        columns.insert(0, ("all", list(vcpus)))
    for first in range(0, len(columns), _COLUMNS + 1):
        shown = columns[first : first + _COLUMNS + 1]
        print_text()
        print_table(
            [title, *(heading for heading, _ in shown)],
            (row and [row[0], *(cell(some, row[1], per_ns) for _, some in shown)] for row in rows),
        )


def _print_counts(vcpus: Vcpus, per_ns: int | None) -> None:
    reasons = sorted({name for vcpu in vcpus for name in vcpu.exit_reasons})
    rows: list[tuple[str, str] | None] = [("exits", "exits")]
    for name in _busiest(vcpus, reasons or names.STOCK_EXITS):
        rows.append((f"  {name}", name))
        if _total(vcpus, induced := name.replace("exit_", "induced_exits_")) and induced != name:
            rows.append(("    of which induced by traps", induced))
        if name in names.FAULTS and _total(vcpus, "pf_emulate"):
            rows.append(("    of which emulated, as for a device", "pf_emulate"))
    if subsets := [name for name in names.SUBSETS if _total(vcpus, name)]:
        rows += [None, *((f"  {n}" if n.startswith("l2_exits_") else n, n) for n in subsets)]
    rows.append(None)
    for group in _EVENTS:
        rows += [
            (f"  {n}" if n.startswith("cr3_") and n != "cr3_writes" else n, n)
            for n in names.GROUPS[group]
        ]
    _print_rows("per second" if per_ns else "counter", vcpus, rows, per_ns)


def _percentile(buckets: Sequence[int], percent: int) -> str:
    low, high = percentile_bounds(buckets, percent) or (0, 0)
    return f">= {duration(low)}" if high is None else f"< {duration(high)}"


def time_label(host: HostInfo) -> str:
    return {True: "EMULATED time", False: "host time", None: "time, maybe emulated"}[host.emulated]


def _print_times(vcpus: Vcpus, host: HostInfo, per_ns: int | None) -> None:
    label = time_label(host)
    reasons = sorted({*names.EXITS, *(name for vcpu in vcpus for name in vcpu.exit_reasons)})
    handling = _busiest(vcpus, [f"{name}_ns" for name in reasons])
    away = [name for name in names.AWAY if any(name in vcpu.stats for vcpu in vcpus)]
    title = f"per second: {label}" if per_ns else label
    _print_rows(title, vcpus, [*((n, n) for n in handling), None, *((n, n) for n in away)], per_ns)
    rows = []
    for exit_class, name in names.HISTOGRAMS.items():
        observed = [buckets for vcpu in vcpus if (buckets := vcpu.histogram(name))]
        if any(merged := [sum(column) for column in zip(*observed, strict=True)]):
            percentiles = [_percentile(merged, percent) for percent in (50, 99)]
            rows.append([exit_class, f"{sum(merged):,}", *percentiles])
    if rows:
        print_text()
        print_table([f"{label} per exit", "timed exits", "p50", "p99"], rows)


def print_contention(snapshot: Snapshot, per_ns: int | None) -> None:
    label = time_label(snapshot.host)
    rows = [(name, name) for name in CONTENTION]
    _print_rows(f"per second: {label}" if per_ns else label, snapshot.vcpus, rows, per_ns)


def print_accesses(snapshot: Snapshot, per_ns: int | None) -> None:
    if not (accesses := snapshot.accesses):
        return
    print_text()
    print_table(
        ["access", "per second" if per_ns else "count", f"{time_label(snapshot.host)} each", ""],
        (
            [
                access.name,
                number_text(1e9 * access.count / per_ns if per_ns else access.count),
                duration(access.time_ns / access.count) if access.time_ns else "n/a",
                access.meaning or "",
            ]
            for access in accesses[:_ACCESS_ROWS]
        ),
        left={0, 3},
    )
    if len(accesses) > _ACCESS_ROWS:
        print_text(f"and {len(accesses) - _ACCESS_ROWS} rarer ones, which --format json lists")


def _notes(vcpus: Vcpus) -> list[str]:
    if not any("exits" in vcpu.stats for vcpu in vcpus):
        return ["n/a: KVM's counters were not read."]
    if not any(vcpu.exit_reasons for vcpu in vcpus):
        return [
            "n/a: this KVM lacks the kvmeter patches.",
            "Its own classes of exit overlap, and they leave some exits out.",
        ]
    states = {group: {vcpu.coverage(group) for vcpu in vcpus} for group in names.GROUPS}
    notes = []
    if states["cr3"] == {Coverage.UNSUPPORTED}:
        notes.append("n/a: only the counters of a KVM with the kvmeter patches see these.")
    if unseen := [group for group in _EVENTS if Coverage.NONE in states[group]]:
        notes.append(
            f"n/a: not observed. Under EPT or NPT, {', '.join(_EVENTS[g] for g in unseen)} "
            f"exit only when trapped ({','.join(unseen)})."
        )
    if any(Coverage.PARTIAL in seen or len(seen) > 1 for seen in states.values()):
        notes.append("*: observed for only part of the time, or on only some vCPUs.")
    return notes


def print_vcpus(vcpus: Vcpus, host: HostInfo, per_ns: int | None = None) -> None:
    _print_counts(vcpus, per_ns)
    if any(v.coverage("timing") in (Coverage.FULL, Coverage.PARTIAL) for v in vcpus):
        _print_times(vcpus, host, per_ns)
    if notes := _notes(vcpus):
        print_text("\n" + "\n".join(notes))


def print_snapshot(snapshot: Snapshot) -> None:
    print_text(f"Host: {snapshot.host.description}")
    print_vcpus(snapshot.vcpus, snapshot.host)


def print_regions(regions: Regions, host: HostInfo) -> None:
    for region in regions.complete:
        passes = "1 pass" if region.passes == 1 else f"{region.passes:,} passes"
        print_text(
            f'\nRegion "{one_line(region.name)}", marked by vCPU {region.marking_vcpu}, {passes}'
        )
        print_vcpus(region.vcpus, host)
    if regions.open or regions.dropped:
        print_text(f"\nRegions not shown: {regions.open} still open, {regions.dropped} dropped.")
