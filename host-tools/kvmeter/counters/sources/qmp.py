# SPDX-License-Identifier: GPL-2.0-or-later
"""Read counters over QMP, from a patched or a stock QEMU on a patched or a stock KVM."""

import functools
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from kvmeter.counters.running_vm import (
    NoStatisticsError,
    NotAcceleratedError,
    Session,
    Vm,
    polling_warnings,
)
from kvmeter.counters.snapshot import (
    CountersResetError,
    Region,
    Regions,
    Snapshot,
    Value,
    VcpuCounters,
    impossible_stat,
)
from kvmeter.counters.sources.binary_stats import Columns, named_values
from kvmeter.counters.sources.proc import contention_of, with_contention
from kvmeter.counters.sources.processes import LocalProcess, qemu_process
from kvmeter.counters.turns import turns
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import UNKNOWN_HOST, HostInfo, marked_lab, this_machine
from kvmeter.vm import control
from kvmeter.vm.qmp import SILENCE_SECONDS, Monitor, NoSuchCommandError, Qmp, RefusedError, open_qmp
from kvmeter.vm.qmp_replies import Column, PackedStats, RegionList, Stat, VcpuStats, not_qemu

# A lab that has greeted us is alive, and may be this much slower than hardware.
_LAB_SLOWDOWN = 12
_TURNS = turns(512, descriptors_each=2)


def _values(monitor: Monitor, stats: Iterable[Stat], reverse: bool = False) -> dict[str, Value]:
    # Interned, or each vCPU of each VM would keep a copy of every name.
    values = {sys.intern(stat.name): stat.value for stat in stats}
    if name := impossible_stat(values):
        raise not_qemu(monitor.name, "query-stats", f"{name} is {values[name]}")
    if reverse:
        for value in values.values():
            if isinstance(value, list):
                value.reverse()
    return values


@functools.lru_cache(maxsize=4)
def _checked_columns(text: bytes, width: int) -> Columns:
    """For rows of at least `width` values."""
    listed = msgspec.json.decode(text, type=list[Column])
    columns = Columns(listed)
    if not sum(column.size for column in listed) <= columns.width <= width:
        raise ValueError("its columns overlap, or a vCPU has too few values")
    if name := impossible_stat(named_values(columns, [0] * width)):
        raise ValueError(f"{name} has the wrong size")
    return columns


def _unpacked(monitor: Monitor, reply: PackedStats) -> dict[int, dict[str, Value]]:
    """The statistics of each vCPU, by its index."""
    rows = {vcpu.index: vcpu.values for vcpu in reply.vcpus}
    try:
        columns = _checked_columns(bytes(reply.columns), min(map(len, rows.values()), default=0))
        if any(max(row, default=0) >= 2**64 for row in rows.values()):
            raise ValueError("a value has over 64 bits")
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise not_qemu(monitor.name, "x-query-kvmeter-stats", error) from None
    return {index: named_values(columns, row) for index, row in rows.items()}


class QmpSource:
    def __init__(self, qmp: Qmp, host: HostInfo | None = None) -> None:
        self._qmp = qmp
        self._patched = self._packs_stats = True
        lab = None if host else self._marked_lab()
        if lab:
            qmp.seconds *= _LAB_SLOWDOWN
        self.process = None if lab and lab != this_machine() else self._local_process()
        self.host = host or lab or (this_machine() if self.process else UNKNOWN_HOST)

    def _marked_lab(self) -> HostInfo | None:
        with suppress(RefusedError):
            return marked_lab(" ".join(c["label"] for c in self._qmp.execute("query-chardev")))
        return None

    def _local_process(self) -> LocalProcess | None:
        """A socket may lead anywhere, through ssh or socat. A vCPU's thread is where KVM is."""
        cpus = self._qmp.execute("query-cpus-fast")
        return qemu_process({cpu["thread-id"]: cpu["cpu-index"] for cpu in cpus})

    def _query(self) -> dict[str, Any] | None:
        if self._patched:
            try:
                return control.query(self._qmp)
            except RefusedError:
                self._patched = False
        return None

    def _no_statistics(self, cause: str) -> KvmeterError:
        with suppress(RefusedError):
            if not self._qmp.execute("query-kvm")["enabled"]:
                return NotAcceleratedError(self._qmp.name)
        return NoStatisticsError(cause)

    def _stats(self) -> dict[str, dict[str, Value]]:
        arguments = {"target": "vcpu", "providers": [{"provider": "kvm"}]}
        try:
            results = self._qmp.execute("query-stats", arguments, list[VcpuStats])
        except NoSuchCommandError:
            raise self._no_statistics(
                f"the QEMU at {self._qmp.name} has no query-stats: that needs 7.1 or newer"
            ) from None
        if not results:
            raise self._no_statistics(
                f"the VM at {self._qmp.name} has no KVM statistics: "
                "it does not run on KVM, or its host's kernel is older than 5.14"
            )
        # Stock QEMU returns each histogram last bucket first.
        reverse = not self._patched
        return {r.qom_path: _values(self._qmp, r.stats, reverse) for r in results}

    def snapshot(self) -> Snapshot:
        if self._packs_stats:
            try:
                reply = self._qmp.execute("x-query-kvmeter-stats", shape=PackedStats)
            except RefusedError:
                self._packs_stats = False
            else:
                stats, read_at = _unpacked(self._qmp, reply), time.monotonic_ns()
                return self._snapshot_of(stats, str(reply.epoch), reply.clock_ns, read_at)
        return self._ask_query_stats()

    def _ask_query_stats(self, tries: int = 5) -> Snapshot:
        before = self._query()
        stats = self._stats()
        read_at = time.monotonic_ns()
        if before and (after := self._query()):
            if after["epoch"] != before["epoch"]:
                if tries == 1:
                    raise CountersResetError(f"the VM at {self._qmp.name} is reset again and again")
                return self._ask_query_stats(tries - 1)
            indexes = {vcpu["qom-path"]: vcpu["index"] for vcpu in after["vcpus"]}
            epoch, timestamp = str(after["epoch"]), (before["clock-ns"] + after["clock-ns"]) // 2
        else:
            timestamp = read_at if self.process else None
            cpus = self._qmp.execute("query-cpus-fast")
            indexes = {cpu["qom-path"]: cpu["cpu-index"] for cpu in cpus}
            epoch = f"thread-{cpus[0]['thread-id']}"
        vcpus = {index: stats[path] for path, index in indexes.items() if path in stats}
        return self._snapshot_of(vcpus, epoch, timestamp, read_at)

    def _snapshot_of(
        self, vcpus: dict[int, dict[str, Value]], epoch: str, timestamp: int | None, read_at: int
    ) -> Snapshot:
        if not vcpus or not all("exits" in stats for stats in vcpus.values()):
            raise not_qemu(self._qmp.name, "query-stats", "it does not give each vCPU's exits")
        return Snapshot(
            self.host,
            tuple(VcpuCounters(index, vcpus[index]) for index in sorted(vcpus)),
            epoch,
            timestamp,
            warnings=polling_warnings(self._qmp.version),
            read_at_ns=read_at,
        )

    def regions(self) -> Regions:
        return read_regions(self._qmp)


def read_regions(monitor: Monitor) -> Regions:
    reply: RegionList = monitor.execute("x-query-kvmeter-regions", shape=RegionList)
    complete = []
    for region in reply.regions:
        vcpus = (VcpuCounters(v.index, _values(monitor, v.stats), v.exact) for v in region.vcpus)
        epoch = str(region.epoch)
        complete.append(Region(region.name, region.vcpu, epoch, region.passes, tuple(vcpus)))
    return Regions(tuple(complete), reply.open, reply.dropped)


class QmpVm(Vm):
    """A monitor takes one client at a time, so the socket is held only while it is in use."""

    def __init__(self, socket: Path | str, seconds: float = SILENCE_SECONDS) -> None:
        super().__init__(str(socket), seconds)

    @contextmanager
    def _open(self) -> Iterator[tuple[Qmp, QmpSource]]:
        with _TURNS, open_qmp(Path(self.name), self.seconds) as qmp:
            yield qmp, QmpSource(qmp)

    def snapshot(self) -> Snapshot:
        with self._open() as (_, source):
            contention = contention_of(source.process)
            return with_contention(source.snapshot(), contention)

    def regions(self) -> Regions:
        with self._open() as (_, source):
            return source.regions()

    @contextmanager
    def connect(self) -> Iterator[Session]:
        with self._open() as (qmp, source):
            yield Session(qmp, source.host, source.snapshot)

    def process(self) -> LocalProcess | None:
        with self._open() as (_, source):
            return source.process
