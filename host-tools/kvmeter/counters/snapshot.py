# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM's counters at one moment, or over an interval."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from kvmeter.counters import names
from kvmeter.counters.addresses import well_known
from kvmeter.counters.code import Code
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import HostInfo

Value = int | bool | list[int]
# From the host's scheduler: a vCPU's time on a CPU, waiting for one, and held back by a quota.
CONTENTION = ("cpu_ns", "run_delay_ns", "throttled_ns")
_BUCKETS = 32


class Coverage(StrEnum):
    FULL = "full"
    PARTIAL = "partial"
    NONE = "none"
    UNSUPPORTED = "unsupported"


class AccessKind(StrEnum):
    PORT = "port"
    MSR = "msr"
    MMIO = "mmio"
    # Its address is the leaf.
    CPUID = "cpuid"


@dataclass(frozen=True)
class Access:
    """How often a guest read, or wrote, one port, MSR or physical address through KVM."""

    kind: AccessKind
    # None stands for all the rare ones of a guest that has used too many to keep apart.
    address: int | None
    write: bool
    count: int
    # What their exits took to handle.
    time_ns: int | None = None

    @property
    def name(self) -> str:
        place = "other" if self.address is None else f"{self.address:#x}"
        return f"{self.kind} {place} {'write' if self.write else 'read'}"

    @property
    def meaning(self) -> str | None:
        return well_known(self.kind, self.address)


def sum_accesses(accesses: Iterable[Access]) -> tuple[Access, ...]:
    """One for each kind, address and direction, the most frequent first."""
    sums: dict[tuple[AccessKind, int | None, bool], Access] = {}
    for access in accesses:
        key = (access.kind, access.address, access.write)
        if other := sums.get(key):
            time = None
            if access.time_ns is not None and other.time_ns is not None:
                time = access.time_ns + other.time_ns
            access = Access(*key, access.count + other.count, time)
        sums[key] = access
    return tuple(sorted(sums.values(), key=lambda access: -access.count))


class CountersResetError(KvmeterError):
    """Two readings do not belong together. The next two may."""


@dataclass(frozen=True)
class VcpuCounters:
    index: int
    # As KVM gives them, in which a zero may mean "not observed". Histograms start at bucket 0.
    stats: Mapping[str, Value]
    # False for a vCPU that was read while it ran, where others were not.
    exact: bool = True
    # None if they were not observed. Only a trace has them, and it always covers an interval.
    accesses: tuple[Access, ...] | None = None
    # When the counters of CONTENTION were read, on our own monotonic clock.
    contention_at_ns: int | None = None

    def coverage(self, group: str) -> Coverage:
        if f"observed_{group}" not in self.stats:
            return Coverage.UNSUPPORTED
        if self.stats.get(f"observed_{group}_changes"):
            return Coverage.PARTIAL
        return Coverage.FULL if self.stats[f"observed_{group}"] else Coverage.NONE

    def _observed(self, name: str) -> Value | None:
        group = names.GROUP_OF.get(name)
        if group and self.coverage(group) is Coverage.NONE:
            return None
        return self.stats.get(name)

    def counter(self, name: str) -> int | None:
        """None if it was not observed."""
        value = self._observed(name)
        return None if value is None or isinstance(value, list) else int(value)

    def rate(self, name: str, interval_ns: int) -> float | None:
        """Per second, in a difference over `interval_ns`."""
        value = self.counter(name)
        if value is None or is_level(name, self.stats[name]):
            return None
        # A halt or a wait is charged when it ends, though it may have begun before the interval.
        most = interval_ns
        if name == "run_delay_ns":
            most = max(interval_ns - (self.counter("cpu_ns") or 0), 0)
        return 1e9 * (min(value, most) if name.endswith("_ns") else value) / interval_ns

    def histogram(self, name: str) -> list[int] | None:
        value = self._observed(name)
        return value if isinstance(value, list) else None

    def _names(self, histograms: bool) -> list[str]:
        return [n for n in sorted({*self.stats, *names.ALL}) if n.endswith("_hist") == histograms]

    @property
    def counters(self) -> dict[str, int | None]:
        return {name: self.counter(name) for name in self._names(histograms=False)}

    @property
    def histograms(self) -> dict[str, list[int] | None]:
        return {name: self.histogram(name) for name in self._names(histograms=True)}

    @property
    def exit_reasons(self) -> dict[str, int]:
        """With any reason that is newer than this program. Empty on a stock KVM."""
        return {
            name: value
            for name, value in self.stats.items()
            if name.startswith("exit_") and not name.endswith("_ns") and isinstance(value, int)
        }

    def _has_grown(self, name: str, earlier: "VcpuCounters") -> bool:
        """A move to another cgroup loses the throttled time of an interval, and nothing else."""
        before, now = earlier.counter(name), self.counter(name)
        return before is not None and now is not None and now >= before

    def since(self, earlier: "VcpuCounters", interval_ns: int | None = None) -> "VcpuCounters":
        stats = {
            name: _difference(name, value, earlier.stats.get(name, value), self.index)
            for name, value in self.stats.items()
            if name not in CONTENTION or self._has_grown(name, earlier)
        }
        # The scheduler's counters were read at other moments, so they are scaled to the interval.
        start, end = earlier.contention_at_ns, self.contention_at_ns
        if interval_ns and start and end and end > start:
            for name in CONTENTION:
                if isinstance(ns := stats.get(name), int):
                    stats[name] = ns * interval_ns // (end - start)
        # The flag and its count of changes are not read at one instant.
        for group in names.GROUPS:
            flag = f"observed_{group}"
            if self.stats.get(flag) != earlier.stats.get(flag):
                stats[f"{flag}_changes"] = stats.get(f"{flag}_changes") or 1
        return replace(self, stats=stats)


def impossible_stat(stats: Mapping[str, Value]) -> str | None:
    """The name of a statistic whose value KVM cannot have given, if there is one."""
    # Nearly all are plain numbers, and this runs for each vCPU of a host in each scrape.
    for name in [n for n, v in stats.items() if isinstance(v, list) or not 0 <= v < 2**64]:
        buckets = stats[name]
        if not isinstance(buckets, list) or not name.endswith("_hist"):
            return name
        if name.startswith("exit_class_") and len(buckets) != _BUCKETS:
            return name
        if any(buckets) and not 0 <= min(buckets) <= max(buckets) < 2**64:
            return name
    return None


def is_level(name: str, value: Value) -> bool:
    return isinstance(value, bool) or name in names.LEVELS


def _difference(name: str, now: Value, before: Value, vcpu: int) -> Value:
    if is_level(name, now):
        return now
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        steps = [new - old for new, old in zip(now, before, strict=True)]
        if min(steps, default=0) >= 0:
            return steps
    elif isinstance(now, int) and isinstance(before, int) and now >= before:
        return now - before
    raise CountersResetError(
        f"{name} of vCPU {vcpu} went down: the counters were reset; read again"
    )


@dataclass(frozen=True)
class Snapshot:
    host: HostInfo
    vcpus: tuple[VcpuCounters, ...]
    epoch: str
    # On the monotonic clock of the host that KVM runs on; None where that cannot be read.
    timestamp_ns: int | None
    # The time that a difference covers.
    interval_ns: int | None = None
    # What it was read through, such as qmp, libvirt, proc, perf or file.
    sources: tuple[str, ...] = ("qmp",)
    # What the reader should know of how it was taken, a sentence each.
    warnings: tuple[str, ...] = ()
    # On our own monotonic clock. It times a difference where the host's cannot be read.
    read_at_ns: int | None = None
    # Only a trace that was asked for it has this, and it covers all vCPUs together.
    code: Code | None = None

    def total(self, name: str) -> int | None:
        """Over the vCPUs that observed it; None if none did."""
        values = [value for vcpu in self.vcpus if (value := vcpu.counter(name)) is not None]
        return sum(values) if values else None

    def rate(self, name: str) -> float | None:
        """Per second, over all vCPUs. None if it was not observed, or this is no difference."""
        if not self.interval_ns:
            return None
        rates = [r for vcpu in self.vcpus if (r := vcpu.rate(name, self.interval_ns)) is not None]
        return sum(rates) if rates else None

    @property
    def accesses(self) -> tuple[Access, ...] | None:
        """Over all vCPUs, the most frequent first. None if they were not observed."""
        if all(vcpu.accesses is None for vcpu in self.vcpus):
            return None
        return sum_accesses(access for vcpu in self.vcpus for access in vcpu.accesses or ())

    @property
    def unseen(self) -> tuple[str, ...]:
        """What it says nothing about, as keys of names.UNSEEN."""

        def covered(group: str) -> bool:
            return any(v.coverage(group) in (Coverage.FULL, Coverage.PARTIAL) for v in self.vcpus)

        seen = {
            "reasons": any(vcpu.exit_reasons for vcpu in self.vcpus),
            "times": covered("timing"),
            "addresses": any(vcpu.accesses is not None for vcpu in self.vcpus),
            "cr3": covered("cr3"),
            "invpcid": covered("invpcid"),
            "histograms": any(isinstance(v, list) for c in self.vcpus for v in c.stats.values()),
        }
        return tuple(key for key in names.UNSEEN if not seen[key])

    def since(self, earlier: "Snapshot") -> "Snapshot":
        """What happened between the two, on the vCPUs that both have."""
        if self.epoch != earlier.epoch:
            raise CountersResetError(
                "the VM was restarted or got another CPUID mask between two readings"
            )
        before, ns = {vcpu.index: vcpu for vcpu in earlier.vcpus}, self._ns_since(earlier)
        vcpus = tuple(v.since(before[v.index], ns) for v in self.vcpus if v.index in before)
        return replace(self, vcpus=vcpus, interval_ns=ns or self.interval_ns)

    def _ns_since(self, earlier: "Snapshot") -> int | None:
        for end, start in (
            (self.timestamp_ns, earlier.timestamp_ns),
            (self.read_at_ns, earlier.read_at_ns),
        ):
            if end is not None and start is not None and end != start:
                if end < start:
                    raise CountersResetError("the clock went back between two readings")
                return end - start
        return None


@dataclass(frozen=True)
class Region:
    name: str
    marking_vcpu: int
    epoch: str
    passes: int
    vcpus: tuple[VcpuCounters, ...]

    @property
    def marked(self) -> VcpuCounters:
        return next(vcpu for vcpu in self.vcpus if vcpu.index == self.marking_vcpu)


@dataclass(frozen=True)
class Regions:
    complete: tuple[Region, ...] = ()
    open: int = 0
    dropped: int = 0
