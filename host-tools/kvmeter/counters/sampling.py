# SPDX-License-Identifier: GPL-2.0-or-later
"""Measure what one VM does over a stretch of time, from the best sources at hand."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from kvmeter.counters import names
from kvmeter.counters.running_vm import NoStatisticsError, Vm
from kvmeter.counters.snapshot import Coverage, Snapshot, VcpuCounters
from kvmeter.counters.tracers import NOT_LOCAL, CannotTraceError, Trace, Tracer, allowed_tracers
from kvmeter.errors import KvmeterError

# Waits while the VM is measured. The event is set if there is no point in waiting longer.
_Wait = Callable[[threading.Event], object]


class NoCodeError(KvmeterError):
    """No tracer can give this VM's exits by address, and trying again will not help."""


class Sampler:
    """Gives differences. One that spans a restart is a CountersResetError, and the next is good.

    A tracer is used if KVM's statistics lack exit reasons, or if `addresses` are wanted. Give a
    tracer's name as True to insist on it, or as False to forbid it. While `by_code` is set, each
    difference also has its exits by guest address, or else is an error.
    """

    def __init__(
        self, vm: Vm, perf: bool | None = None, addresses: bool = False, **wishes: bool | None
    ) -> None:
        self.vm = vm
        wishes["perf"] = perf
        self._tracers = allowed_tracers(wishes)
        self._insists = any(wishes.values())
        self._addresses = addresses
        self.by_code = False
        self._last: Snapshot | None = None
        # BPF stays attached from one interval to the next for as long as this is kept.
        self._last_trace: Trace | None = None
        # Why each tracer cannot be used, which is found out only once.
        self._obstacles: dict[str, str] = {}
        self._code_obstacles: dict[str, str] = {}

    def interval(self, seconds: float) -> Snapshot:
        """Without a tracer, each call goes on from where the one before ended."""
        last, self._last = self._last, None
        if last and last.read_at_ns and not self.by_code:
            seconds = max(seconds - (time.monotonic_ns() - last.read_at_ns) / 1e9, seconds / 2)
        return self._measure(lambda ended: ended.wait(seconds), last, whole=False)

    def around(self, action: Callable[[], object]) -> Snapshot:
        """What the VM does while `action` runs."""
        return self._measure(lambda _: action(), None, whole=True)

    def _measure(self, wait: _Wait, before: Snapshot | None, whole: bool) -> Snapshot:
        if not self.by_code:
            return self._count(wait, before, whole)
        for tracer in self._tracers:
            if tracer.name not in self._code_obstacles:
                try:
                    if tracer.name == "bpf":
                        return self._count_beside_bpf_code(wait, whole)
                    return self._trace_with(
                        tracer, wait, self._has_statistics(), whole, by_code=True
                    )
                except CannotTraceError as error:
                    self._code_obstacles[tracer.name] = str(error)
        causes = "; and ".join(dict.fromkeys(self._code_obstacles.values()))
        raise NoCodeError(
            f"cannot find the code behind the exits of {self.vm.name}: "
            f"{causes or 'that takes BPF or perf, and both are ruled out'}"
        )

    def _has_statistics(self) -> bool:
        try:
            self.vm.snapshot()
        except NoStatisticsError:
            return False
        return True

    def _count_beside_bpf_code(self, wait: _Wait, whole: bool) -> Snapshot:
        """This BPF program is a separate one, which also works where the other cannot."""
        from kvmeter.counters.sources.bpf_code import code_counter

        if not (process := self.vm.process()):
            raise CannotTraceError(NOT_LOCAL)
        with code_counter(process.pid) as counter:
            counted = self._count(lambda end: counter.count_during(lambda: wait(end)), None, whole)
            code = counter.code()
        sources = counted.sources if "bpf" in counted.sources else (*counted.sources, "bpf-code")
        return replace(counted, sources=sources, code=code)

    def _count(self, wait: _Wait, before: Snapshot | None, whole: bool) -> Snapshot:
        try:
            before = before or self.vm.snapshot()
        except NoStatisticsError as error:
            if traced := self._trace(wait, False, whole):
                return traced
            raise NoStatisticsError("; and ".join([str(error), *self._causes()])) from None
        untried = len(self._obstacles) < len(self._tracers)
        if untried and (self._insists or self._addresses or "reasons" in before.unseen):
            if traced := self._trace(wait, True, whole):
                return traced
            # The attempt took time, which is no part of the interval.
            before = self.vm.snapshot()
        if self._insists:
            raise KvmeterError(
                f"cannot trace {self.vm.name}: {'; and '.join(self._causes())}; without "
                f"--{self._tracers[0].name}, its counters are read through {before.sources[0]}"
            )
        wait(threading.Event())
        self._last = self.vm.snapshot()
        return _warned(self._last.since(before), *self._missed())

    def _causes(self) -> list[str]:
        return list(dict.fromkeys(self._obstacles.values()))

    def _missed(self, what: str = "would see more") -> list[str]:
        by_cause = {cause: name for name, cause in self._obstacles.items()}
        return [f"{name} {what}, but {cause}." for cause, name in by_cause.items()]

    def _trace(self, wait: _Wait, with_statistics: bool, whole: bool) -> Snapshot | None:
        """With the first tracer that works. None if none does."""
        for tracer in self._tracers:
            if tracer.name not in self._obstacles:
                try:
                    traced = self._trace_with(tracer, wait, with_statistics, whole)
                    return _warned(traced, *self._missed("would cost the VM less"))
                except CannotTraceError as error:
                    self._obstacles[tracer.name] = str(error)
        return None

    def _trace_with(
        self, tracer: Tracer, wait: _Wait, with_statistics: bool, whole: bool, **options: bool
    ) -> Snapshot:
        if not (process := self.vm.process()):
            raise CannotTraceError(NOT_LOCAL)
        with tracer.trace(process, self.vm.seconds, **options) as running:
            self._last_trace = running
            before = self.vm.snapshot() if with_statistics else None
            running.begin(_moment(before))
            wait(running.ended)
            after = self.vm.snapshot() if with_statistics else None
            counted = after.since(before) if after and before else None
            traced = running.finish(_moment(after), process)
        if not counted:
            return traced
        # A trace that was cut short covers another time than the statistics, so give only one.
        if running.overflowed and whole:
            counted = replace(counted, code=traced.code and replace(traced.code, exact=False))
            return _warned(counted, "The exits came too fast to trace throughout: use --interval.")
        if running.overflowed:
            return _warned(traced, *counted.warnings)
        return with_trace(counted, traced)


def with_trace(counted: Snapshot, traced: Snapshot) -> Snapshot:
    by_index = {vcpu.index: vcpu for vcpu in traced.vcpus}
    vcpus = tuple(_merged(vcpu, by_index.get(vcpu.index)) for vcpu in counted.vcpus)
    sources = (*counted.sources, *traced.sources)
    both = replace(counted, vcpus=vcpus, sources=sources, code=traced.code)
    return _warned(both, *traced.warnings)


def _moment(snapshot: Snapshot | None) -> int:
    return (snapshot and snapshot.timestamp_ns) or time.monotonic_ns()


def _warned(snapshot: Snapshot, *warnings: str) -> Snapshot:
    return replace(snapshot, warnings=(*snapshot.warnings, *warnings))


def _merged(counted: VcpuCounters, traced: VcpuCounters | None) -> VcpuCounters:
    """The trace fills in what KVM's own counters lack."""
    if not traced:
        return counted
    stats = dict(counted.stats)
    if counted.coverage("timing") is not Coverage.FULL:
        stats = {name: v for name, v in stats.items() if names.GROUP_OF.get(name) != "timing"}
        stats |= {
            name: value
            for name, value in traced.stats.items()
            if name.endswith(("_ns", "_hist")) or name.startswith("observed_timing")
        }
    if not counted.exit_reasons:
        stats |= traced.exit_reasons | {"exits": traced.stats["exits"]}
    return replace(counted, stats=stats, accesses=traced.accesses)
