# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM's counters at one moment, or over an interval."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from kvmeter.counters import names
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import HostInfo

Value = int | bool | list[int]


class Coverage(StrEnum):
    FULL = "full"
    PARTIAL = "partial"
    NONE = "none"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class VcpuCounters:
    index: int
    # As KVM gives them, in which a zero may mean "not observed". Histograms start at bucket 0.
    stats: Mapping[str, Value]
    # False for a vCPU that was read while it ran, where others were not.
    exact: bool = True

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

    def since(self, earlier: "VcpuCounters") -> "VcpuCounters":
        stats = {
            name: _difference(name, value, earlier.stats.get(name, value), self.index)
            for name, value in self.stats.items()
        }
        # The flag and its count of changes are not read at one instant.
        for group in names.GROUPS:
            flag = f"observed_{group}"
            if self.stats.get(flag) != earlier.stats.get(flag):
                stats[f"{flag}_changes"] = stats.get(f"{flag}_changes") or 1
        return replace(self, stats=stats)


def _difference(name: str, now: Value, before: Value, vcpu: int) -> Value:
    if isinstance(now, bool) or name in names.LEVELS:
        return now
    pairs = zip(*(v if isinstance(v, list) else [v] for v in (now, before)), strict=True)
    steps = [new - old for new, old in pairs]
    if min(steps, default=0) < 0:
        raise KvmeterError(f"{name} of vCPU {vcpu} went down: the counters were reset; read again")
    return steps if isinstance(now, list) else steps[0]


@dataclass(frozen=True)
class Snapshot:
    host: HostInfo
    vcpus: tuple[VcpuCounters, ...]
    epoch: str
    # On the monotonic clock of the host that KVM runs on; None where that cannot be read.
    timestamp_ns: int | None
    interval_ns: int | None = None

    def since(self, earlier: "Snapshot") -> "Snapshot":
        """What happened between the two, on the vCPUs that both have."""
        if self.epoch != earlier.epoch:
            raise KvmeterError(
                "the VM was restarted or got another CPUID mask between two readings"
            )
        before = {vcpu.index: vcpu for vcpu in earlier.vcpus}
        vcpus = tuple(v.since(before[v.index]) for v in self.vcpus if v.index in before)
        if self.timestamp_ns is None or earlier.timestamp_ns is None:
            return replace(self, vcpus=vcpus)
        return replace(self, vcpus=vcpus, interval_ns=self.timestamp_ns - earlier.timestamp_ns)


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
