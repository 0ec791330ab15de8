# SPDX-License-Identifier: GPL-2.0-or-later
"""Counters as JSON. Keys may be added; those that are here stay."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from kvmeter.counters import names
from kvmeter.counters.readings import Reading
from kvmeter.counters.render.code import code_json
from kvmeter.counters.snapshot import CONTENTION, Regions, Snapshot, VcpuCounters
from kvmeter.model.histograms import percentile_bounds
from kvmeter.output.formats import Json

if TYPE_CHECKING:
    from kvmeter.counters.counting import CountedRun


def _vcpu(vcpu: VcpuCounters) -> Json:
    histograms = vcpu.histograms
    return {
        "index": vcpu.index,
        "coverage": {group: vcpu.coverage(group) for group in names.GROUPS},
        "counters": vcpu.counters,
        "histograms": histograms,
        "percentiles_ns": {
            name: {f"p{percent}": percentile_bounds(buckets, percent) for percent in (50, 99)}
            for name, buckets in histograms.items()
            if buckets and any(buckets)
        },
    }


def snapshot_json(snapshot: Snapshot) -> Json:
    return {
        "host": snapshot.host.to_json(),
        "clock": snapshot.host.clock,
        "epoch": snapshot.epoch,
        "timestamp_ns": snapshot.timestamp_ns,
        "interval_ns": snapshot.interval_ns,
        "vcpus": [_vcpu(vcpu) for vcpu in snapshot.vcpus],
        **code_json(snapshot.code),
    }


def _activity(vcpu: VcpuCounters, interval_ns: int | None) -> Json:
    counters = vcpu.counters | {name: vcpu.counter(name) for name in CONTENTION}
    rates = {name: vcpu.rate(name, interval_ns) for name in counters} if interval_ns else None
    accesses = None if vcpu.accesses is None else [asdict(access) for access in vcpu.accesses]
    return {"counters": counters, "per_second": rates, "accesses": accesses}


def reading_json(reading: Reading) -> Json:
    about: Json = {"vm": reading.vm, "unix_time": reading.unix_time, "error": reading.error}
    if not (snapshot := reading.snapshot):
        return about
    return {
        **about,
        "command": reading.command or None,
        "sources": snapshot.sources,
        "unseen": snapshot.unseen,
        "warnings": snapshot.warnings,
        **snapshot_json(snapshot),
        "vcpus": [_vcpu(vcpu) | _activity(vcpu, snapshot.interval_ns) for vcpu in snapshot.vcpus],
    }


def regions_json(regions: Regions) -> Json:
    return {
        "regions": [
            {
                "name": region.name,
                "vcpu": region.marking_vcpu,
                "passes": region.passes,
                "vcpus": [_vcpu(vcpu) | {"exact": vcpu.exact} for vcpu in region.vcpus],
            }
            for region in regions.complete
        ],
        "regions_open": regions.open,
        "regions_dropped": regions.dropped,
    }


def run_json(run: "CountedRun") -> Json:
    return snapshot_json(run.snapshot) | {
        "ending": run.ending.value,
        "exit_code": run.exit_code,
        "console": run.console,
        "console_lost_bytes": run.console_lost_bytes,
        **regions_json(run.regions),
    }
