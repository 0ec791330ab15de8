# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM that is known by its process, and is read without its QMP socket."""

import time
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import NoReturn

from kvmeter.counters.running_vm import (
    Configuration,
    NoStatisticsError,
    NotAcceleratedError,
    Session,
    Vm,
)
from kvmeter.counters.snapshot import Snapshot, VcpuCounters
from kvmeter.counters.sources.debugfs import DebugfsMonitor
from kvmeter.counters.sources.proc import contention_of, with_contention
from kvmeter.counters.sources.processes import LocalProcess, local_process
from kvmeter.counters.sources.stats_fd import borrowed_snapshot
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import this_machine
from kvmeter.vm.qmp import SILENCE_SECONDS


class ProcessVm(Vm):
    def __init__(
        self,
        pid: int,
        seconds: float = SILENCE_SECONDS,
        name: str | None = None,
        manager: Vm | None = None,
    ) -> None:
        """`manager` is the same VM as its manager shows it, for what the process does not tell."""
        super().__init__(name or f"pid {pid}", seconds)
        self.pid = pid
        self._manager = manager

    def process(self) -> LocalProcess:
        process = local_process(self.pid)
        if not process:
            raise KvmeterError(f"no program has pid {self.pid}: is the VM running?")
        return process

    def snapshot(self) -> Snapshot:
        process = self.process()
        ids = process.vcpu_ids()
        if ids == []:
            if process.is_qemu:
                raise NotAcceleratedError(self.name)
            raise KvmeterError(f"{self.name} is {process.argv[0]}, which runs no KVM guest")
        contention = contention_of(process)
        with suppress(NoStatisticsError):
            counted = DebugfsMonitor(process, self.name, self.seconds).snapshot()
            return with_contention(counted, contention)
        warnings = []
        if ids:
            with suppress(NoStatisticsError):
                return with_contention(borrowed_snapshot(process, ids), contention)
        if self._manager:
            try:
                return self._manager.snapshot()
            except NotAcceleratedError:
                raise
            except KvmeterError as error:
                warnings.append(f"KVM's counters were not read, because {error}.")
        indexes = sorted(process.vcpu_threads().values()) or range(len(ids or ()))
        vcpus, now = tuple(VcpuCounters(index, {}) for index in indexes), time.monotonic_ns()
        bare = Snapshot(this_machine(), vcpus, f"pid-{self.pid}", now, None, (), read_at_ns=now)
        if contention:
            return replace(with_contention(bare, contention), warnings=tuple(warnings))
        if ids is None:
            raise NoStatisticsError(f"we may not look into {self.name}: run kvmeter as root")
        raise NoStatisticsError(f"{self.name} has no counters to read without --qmp or --domain")

    def configuration(self) -> Configuration | None:
        if self._manager:
            with suppress(KvmeterError):
                return self._manager.configuration()
        return super().configuration()

    def connect(self) -> AbstractContextManager[Session]:
        try:
            monitor = DebugfsMonitor(self.process(), self.name, self.seconds)
        except NoStatisticsError as error:
            raise KvmeterError(f"cannot reach the switches of {self.name}: {error}") from None
        return nullcontext(Session(monitor, this_machine(), monitor.snapshot))


class MissingVm(Vm):
    """A VM that was asked for by name, and does not run just now."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, 0)
        self.cause = cause

    def _fail(self) -> NoReturn:
        raise KvmeterError(self.cause)

    snapshot = connect = process = _fail
