# SPDX-License-Identifier: GPL-2.0-or-later
"""Counters as CSV: a row for each counter of each vCPU, in the whole run and in each region."""

import csv
import sys

from kvmeter.counters import names
from kvmeter.counters.snapshot import Coverage, Regions, Snapshot
from kvmeter.report.terminal import spreadsheet_text


def print_csv(snapshot: Snapshot, regions: Regions | None) -> None:
    """A counter that was not observed has an empty value."""
    scopes = [("", None, snapshot.vcpus)] + [
        (spreadsheet_text(region.name), region.marking_vcpu, region.vcpus)
        for region in (regions.complete if regions else ())
    ]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["region", "marked_by", "vcpu", "counter", "value", "coverage", "clock"])
    for region, marked_by, vcpus in scopes:
        for vcpu in vcpus:
            for name, value in vcpu.counters.items():
                coverage = Coverage.UNSUPPORTED if value is None else Coverage.FULL
                if name in names.GROUP_OF:
                    coverage = vcpu.coverage(names.GROUP_OF[name])
                clock = snapshot.host.clock if name.endswith("_ns") else ""
                writer.writerow([region, marked_by, vcpu.index, name, value, coverage, clock])
