# SPDX-License-Identifier: GPL-2.0-or-later
"""Count a VM's exits in the kernel with BPF, which needs no patch and no monitor."""

import re
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import psutil

from kvmeter.counters.snapshot import Snapshot
from kvmeter.counters.sources.bpf_loader import Program
from kvmeter.counters.sources.bpf_records import Record, counters
from kvmeter.counters.sources.processes import LocalProcess
from kvmeter.counters.tracers import NEEDS_ROOT, CannotTraceError
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import this_machine

# Reentrant, because the garbage collector may end a watch while this is held.
_lock = threading.RLock()
# By whether they are detailed. A program that was refused once is not tried for each VM.
_programs = weakref.WeakValueDictionary[bool, Program]()
_refusals: dict[bool, str] = {}
# A copy of each vCPU's record, by KVM's number for the vCPU.
_Records = Mapping[int, Record]


def _program(detailed: bool) -> Program:
    if detailed in _refusals:
        raise CannotTraceError(_refusals[detailed])
    try:
        return _programs.get(detailed) or _programs.setdefault(detailed, Program(detailed))
    except CannotTraceError as error:
        _refusals[detailed] = str(error)
        raise


def _forget(program: Program, pid: int, records: dict[int, int]) -> None:
    with _lock:
        program.forget(pid, records)


class Watch:
    """A VM's vCPUs are counted for as long as something refers to this. Get it from watch()."""

    def __init__(self, owner: psutil.Process, detailed: bool) -> None:
        self.owner = owner
        self._program = _program(detailed)
        self._epoch = f"bpf-{owner.pid}-{time.monotonic_ns()}"
        self._numbers: dict[int, int] = {}
        self.end = weakref.finalize(self, _forget, self._program, owner.pid, self._numbers)
        self.end.atexit = False

    def include(self, vcpu_ids: list[int]) -> None:
        self._program.watch(self.owner.pid, vcpu_ids, self._numbers)

    def records(self) -> _Records:
        return {vcpu_id: self._program.read(n) for vcpu_id, n in sorted(self._numbers.items())}

    def snapshot(self, process: LocalProcess, before: _Records | None = None) -> Snapshot:
        """Since the watch began, or with addresses since `before` was read."""
        records, read_at = self.records(), time.monotonic_ns()
        idle, addresses = self._program.record_type(), before is not None
        pairs = [(now, (before or {}).get(vcpu_id, idle)) for vcpu_id, now in records.items()]
        by_index = dict(enumerate(pairs))
        if indexes := process.vcpu_threads():
            by_thread = {now.thread: (now, earlier) for now, earlier in pairs}
            by_index = {index: by_thread.get(tid, (idle, idle)) for tid, index in indexes.items()}
        vcpus = tuple(counters(n, *by_index[n], addresses) for n in sorted(by_index))
        return Snapshot(this_machine(), vcpus, self._epoch, read_at, None, ("bpf",), (), read_at)


_watches = weakref.WeakValueDictionary[tuple[int, bool], Watch]()


def watch(process: LocalProcess, detailed: bool) -> Watch:
    """Start to count a VM's vCPUs, or add those that are new. `detailed` adds times and addresses.

    Nothing is loaded into the kernel until a process with a vCPU has been found.
    """
    try:
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        owner = psutil.Process(int(re.findall(rb"^Tgid:\s*(\d+)", status, re.M)[0]))
    except (OSError, psutil.Error):
        raise KvmeterError("the VM has stopped") from None
    if not (vcpu_ids := process.vcpu_ids()):
        if (owner.pid, detailed) in _watches:
            raise KvmeterError("the VM has stopped")
        raise CannotTraceError(NEEDS_ROOT if vcpu_ids is None else "the VM has no vCPU in KVM")
    with _lock:
        found = _watches.get((owner.pid, detailed))
        if found and found.owner != owner:
            # Its process id has been used again.
            found.end()
            found = None
        _watches[owner.pid, detailed] = found = found or Watch(owner, detailed)
        found.include(vcpu_ids)
        return found


class Trace:
    """While it is kept, the VM stays watched, and the next trace sees halts that span both."""

    overflowed = False

    def __init__(self, watched: Watch) -> None:
        self.ended = threading.Event()
        self._watch = watched

    def begin(self, start_ns: int) -> None:
        self._before, self._start_ns = self._watch.records(), time.monotonic_ns()

    def finish(self, end_ns: int, process: LocalProcess) -> Snapshot:
        snapshot = self._watch.snapshot(process, self._before)
        if not self._watch.owner.is_running():
            raise KvmeterError("the VM stopped during the trace")
        return replace(snapshot, interval_ns=(snapshot.timestamp_ns or end_ns) - self._start_ns)


def trace(process: LocalProcess, seconds: float) -> AbstractContextManager[Trace]:
    return nullcontext(Trace(watch(process, detailed=True)))
