# SPDX-License-Identifier: GPL-2.0-or-later
"""The readings of running VMs, one after another: each with its source and what that misses."""

import shlex
import sys
import textwrap
import time

from kvmeter.counters import names
from kvmeter.counters.readings import Reading
from kvmeter.counters.render.as_csv import CsvWriter
from kvmeter.counters.render.as_json import reading_json, regions_json
from kvmeter.counters.render.as_table import (
    print_accesses,
    print_contention,
    print_regions,
    print_vcpus,
)
from kvmeter.counters.render.code import print_code, print_code_csv
from kvmeter.counters.snapshot import Regions, Snapshot
from kvmeter.counters.tracers import TRACERS
from kvmeter.output.formats import print_json
from kvmeter.output.terminal import duration, one_line, print_text


def _remedy(unseen: str, snapshot: Snapshot) -> str:
    is_patched = any("observed_cr3" in vcpu.stats for vcpu in snapshot.vcpus)
    if unseen == "histograms":
        return "--qmp"
    if unseen in ("cr3", "invpcid"):
        return "kvmeter trap" if is_patched else "the KVM patches"
    if unseen == "times" and is_patched:
        return "kvmeter trap --timing"
    return "--bpf or --perf" if snapshot.interval_ns else "--interval with --bpf or --perf"


def unseen_text(snapshot: Snapshot) -> str:
    """What it cannot see, and what would."""
    by_remedy: dict[str, list[str]] = {}
    for unseen in snapshot.unseen:
        by_remedy.setdefault(_remedy(unseen, snapshot), []).append(names.UNSEEN[unseen])
    if "proc" not in snapshot.sources:
        by_remedy["kvmeter as root on the VM's host"] = ["CPU contention"]
    return "; ".join(f"{', '.join(what)} (use {remedy})" for remedy, what in by_remedy.items())


def _print_paragraph(text: str) -> None:
    print_text(textwrap.fill(text, 80, subsequent_indent="  ", break_on_hyphens=False))


def _print_table(reading: Reading, snapshot: Snapshot) -> None:
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(reading.unix_time))
    print_text(f"VM: {one_line(reading.vm)}, at {when}")
    print_text(f"Host: {snapshot.host.description}")
    print_text(f"Source: {one_line(' + '.join(snapshot.sources))}")
    if snapshot.interval_ns:
        clock = " of EMULATED time" if snapshot.host.emulated else ""
        clock = " by our own clock" if snapshot.timestamp_ns is None else clock
        during = f", during {shlex.join(reading.command)}" if reading.command else ""
        print_text(f"Interval: {duration(snapshot.interval_ns)}{clock}{one_line(during)}")
    per_ns = None if reading.command else snapshot.interval_ns
    print_vcpus(snapshot.vcpus, snapshot.host, per_ns)
    if "proc" in snapshot.sources:
        print_contention(snapshot, per_ns)
    print_accesses(snapshot, per_ns)
    if snapshot.code:
        print_code(snapshot.code, snapshot.host, per_ns)
    print_text()
    for tracer in TRACERS:
        if tracer.name in snapshot.sources and snapshot.total("time_userspace_ns") is None:
            _print_paragraph(tracer.about_times)
    if unseen := unseen_text(snapshot):
        _print_paragraph(f"Not seen: {unseen}.")


class ReadingPrinter:
    """Unless a reading `is_only`, its JSON takes one line, so that a stream of them can be read."""

    def __init__(self, output: str, is_only: bool) -> None:
        self._output, self._is_only = output, is_only
        self._csv: CsvWriter | None = None
        self._has_code_header = False
        self._gap = ""
        # What has just been said of each VM, which is not said again.
        self._said: dict[str, tuple[str, ...]] = {}

    def print(self, reading: Reading, regions: Regions | None = None) -> None:
        snapshot = reading.snapshot
        if self._output == "json":
            content = reading_json(reading) | (regions_json(regions) if regions else {})
            print_json(content, one_line=not self._is_only)
        elif snapshot and snapshot.code and self._output == "csv":
            print_code_csv(snapshot.code, snapshot.host, reading, not self._has_code_header)
            self._has_code_header = True
        elif snapshot and self._output == "csv":
            self._csv = self._csv or CsvWriter(with_readings=True)
            self._csv.write(snapshot, regions, reading)
        elif snapshot:
            sys.stdout.write(self._gap)
            self._gap = "\n"
            _print_table(reading, snapshot)
            if regions:
                print_regions(regions, snapshot.host)
        sys.stdout.flush()
        about = "" if self._is_only else f"{reading.vm}: "
        # The last refusal also ends the command, as its error.
        refused = snapshot.code.refused if snapshot and snapshot.code and not self._is_only else ()
        messages = (
            tuple(f"warning: {about}{warning}" for warning in (*snapshot.warnings, *refused))
            if snapshot
            else (f"kvmeter: {reading.error}",)
        )
        for message in messages:
            if message not in self._said.get(reading.vm, ()):
                print(one_line(message), file=sys.stderr)
        self._said[reading.vm] = messages
