# SPDX-License-Identifier: GPL-2.0-or-later
"""How the host's scheduler treats each vCPU, from /proc and the cgroup files of any kernel."""

import functools
import os
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

import psutil

from kvmeter.counters.snapshot import Snapshot, Value, VcpuCounters
from kvmeter.counters.sources.processes import LocalProcess, kernel_file

_PROC = "/proc"
# Version 2 of cgroups counts in microseconds, and version 1 in nanoseconds.
_THROTTLED = re.compile(rb"^throttled_(usec|time) (\d+)$", re.M)


@functools.cache
def _cgroup_mount() -> tuple[str, str] | None:
    """The CPU controller's name in /proc/PID/cgroup, which is empty in version 2, and its root."""
    mounts = psutil.disk_partitions(all=True)
    old = [("cpu", m) for m in mounts if m.fstype == "cgroup" and "cpu" in m.opts.split(",")]
    new = [("", m) for m in mounts if m.fstype == "cgroup2"]
    return next(((name, mount.mountpoint) for name, mount in old + new), None)


def _cgroups(task: str) -> list[str]:
    """A thread's cgroup and all above it, since the quota of any of them stops the thread."""
    if mount := _cgroup_mount():
        with suppress(OSError):
            for line in os.fsdecode(kernel_file(f"{task}/cgroup")).splitlines():
                _, controllers, place = line.split(":", 2)
                parts = list(filter(None, place.split("/")))
                # With .. in its path, it is outside of what our namespace can see.
                if mount[0] in controllers.split(",") and ".." not in parts:
                    return list(accumulate(parts, "{}/{}".format, initial=mount[1]))
    return []


def _throttled_ns(group: str) -> int | None:
    with suppress(OSError):
        if found := _THROTTLED.search(kernel_file(f"{group}/cpu.stat")):
            return int(found[2]) * (1000 if found[1] == b"usec" else 1)
    return None


def contention_of(process: LocalProcess | None) -> dict[int, VcpuCounters]:
    """The counters of CONTENTION by vCPU, where the VM is on this machine and they can be read.

    Read them before KVM's counters, so that a tracer's reading can follow those at once.
    """
    if not process:
        return {}
    stats: dict[int, dict[str, Value]] = {}
    groups, read_at = {}, {}
    for thread, index in process.vcpu_threads().items():
        task = f"{_PROC}/{process.pid}/task/{thread}"
        with suppress(OSError):
            with open(f"{task}/schedstat", "rb", buffering=0) as file:  # noqa: PTH123
                # After any system call, other threads may keep us waiting. So this is just before.
                read_at[index] = time.monotonic_ns()
                cpu_ns, run_delay_ns, turns = map(int, file.read(100).split())
            # A kernel that keeps no such statistics gives three zeros.
            if turns:
                stats[index] = {"cpu_ns": cpu_ns, "run_delay_ns": run_delay_ns}
                groups[index] = _cgroups(task)
    # A cgroup has one figure, summed over CPUs. Its vCPUs share that, so that their sum is right.
    members = Counter(group for own in groups.values() for group in own)
    shares = {g: ns // n for g, n in members.items() if (ns := _throttled_ns(g)) is not None}
    for index, own in groups.items():
        if known := [shares[group] for group in own if group in shares]:
            stats[index]["throttled_ns"] = sum(known)
    return {n: VcpuCounters(n, stats[n], contention_at_ns=read_at[n]) for n in stats}


def with_contention(snapshot: Snapshot, contention: dict[int, VcpuCounters]) -> Snapshot:
    def joined(vcpu: VcpuCounters) -> VcpuCounters:
        if not (own := contention.get(vcpu.index)):
            return vcpu
        stats = {**vcpu.stats, **own.stats}
        return replace(vcpu, stats=stats, contention_at_ns=own.contention_at_ns)

    if not contention:
        return snapshot
    vcpus = tuple(map(joined, snapshot.vcpus))
    return replace(snapshot, vcpus=vcpus, sources=(*snapshot.sources, "proc"))
