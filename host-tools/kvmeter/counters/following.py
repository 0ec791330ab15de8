# SPDX-License-Identifier: GPL-2.0-or-later
"""Keep BPF attached to a VM, so that its totals have exit reasons on a stock KVM too."""

from dataclasses import replace
from typing import TYPE_CHECKING

from kvmeter.counters.running_vm import NoStatisticsError, Vm
from kvmeter.counters.sampling import with_trace
from kvmeter.counters.snapshot import Snapshot
from kvmeter.counters.sources.processes import LocalProcess
from kvmeter.counters.tracers import NOT_LOCAL, CannotTraceError
from kvmeter.errors import KvmeterError

if TYPE_CHECKING:
    from kvmeter.counters.sources.bpf import Watch


class Follower:
    """It stays attached to one VM until it is dropped. BPF's totals begin at its first snapshot.

    `bpf` is a wish, as Sampler takes it. `timing` adds the times of exits to their reasons.
    """

    def __init__(self, bpf: bool | None, timing: bool) -> None:
        self._bpf, self._timing = bpf, timing
        self._watch: Watch | None = None
        self._process: LocalProcess | None = None
        self._process_key: object = None

    def snapshot(self, vm: Vm) -> Snapshot:
        if self._watch and not self._watch.owner.is_running():
            self._watch = None
        try:
            counted = vm.snapshot()
        except NoStatisticsError as error:
            if self._bpf is False:
                raise
            try:
                return self._traced(vm.process())
            except CannotTraceError as obstacle:
                raise NoStatisticsError(f"{error}; and {obstacle}") from None
        is_counted = counted.total("exit_other_ns" if self._timing else "exit_other") is not None
        if self._bpf is False or (is_counted and not self._bpf):
            self._watch = None
            return counted
        # To find the process may take a connection of its own, so it is kept while the VM lasts.
        if (key := (counted.epoch, len(counted.vcpus))) != self._process_key:
            self._process, self._process_key = vm.process(), key
        try:
            return with_trace(counted, self._traced(self._process))
        except CannotTraceError as obstacle:
            if self._bpf:
                raise KvmeterError(f"cannot trace {vm.name}: {obstacle}") from None
            warning = f"bpf would see more, but {obstacle}."
            return replace(counted, warnings=(*counted.warnings, warning))

    def _traced(self, process: LocalProcess | None) -> Snapshot:
        from kvmeter.counters.sources.bpf import watch

        if not process:
            raise CannotTraceError(NOT_LOCAL)
        self._watch = watch(process, self._timing)
        return self._watch.snapshot(process)
