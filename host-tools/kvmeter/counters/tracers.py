# SPDX-License-Identifier: GPL-2.0-or-later
"""Tracers see each exit through KVM's tracepoints, and fill in what its counters lack.

A tracer is a row of TRACERS, and a module of that name in sources/ with this function:

    def trace(process: LocalProcess, seconds: float) -> AbstractContextManager[Trace]

`seconds` is the time that a step may take. The row gives the commands --NAME and --no-NAME.
"""

import importlib
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, cast

from kvmeter.counters.snapshot import Snapshot
from kvmeter.counters.sources.processes import LocalProcess
from kvmeter.errors import KvmeterError

# By a tracer's name: True insists on it, False forbids it, and None uses it where it helps.
Wishes = Mapping[str, bool | None]
# Obstacles that all tracers have, in the same words so that each is said once.
NOT_LOCAL = "the VM is not a process of this machine"
NEEDS_ROOT = "the kernel does not let us trace; that takes root, and a kernel not locked down"
NO_TRACEPOINTS = "KVM's tracepoints cannot be found; is tracefs mounted?"


class CannotTraceError(KvmeterError):
    """Trying again will not help. The message is a clause, such as "perf is not installed"."""


class Trace(Protocol):
    """Call `begin` and then `finish`, each with a time on the monotonic clock."""

    # Set once nothing more will be traced, so that there is no point in waiting.
    ended: threading.Event
    # Whether the trace was cut short, and covers less time than was asked for.
    overflowed: bool

    def begin(self, start_ns: int) -> None: ...

    def finish(self, end_ns: int, process: LocalProcess) -> Snapshot: ...


@dataclass(frozen=True)
class Tracer:
    name: str
    option_help: str
    # A tracer that slows each exit much is never used on many VMs unasked.
    is_costly: bool
    # What its times include, for the reader of a table.
    about_times: str

    def trace(
        self, process: LocalProcess, seconds: float, **options: bool
    ) -> AbstractContextManager[Trace]:
        # Imported late, so that a command which traces nothing starts quickly.
        module = importlib.import_module(f"kvmeter.counters.sources.{self.name}")
        return cast(AbstractContextManager[Trace], module.trace(process, seconds, **options))


# They are tried in this order.
TRACERS = (
    Tracer(
        "bpf",
        "Count exits in the kernel with BPF. By default it is used if KVM does not count reasons.",
        is_costly=False,
        about_times="BPF's times run from an exit to the next entry, less halts, time in QEMU "
        "and time scheduled out. They include a part of BPF's own cost.",
    ),
    Tracer(
        "perf",
        "Trace exits with perf, which slows each exit. By default it is used only on a single VM.",
        is_costly=True,
        about_times="perf's times run from an exit to the next entry, less halts. "
        "They include time in QEMU, time preempted, and perf's own cost.",
    ),
)


def allowed_tracers(wishes: Wishes) -> list[Tracer]:
    """Those that are insisted on, or else all that are not forbidden."""
    insisted = [tracer for tracer in TRACERS if wishes.get(tracer.name)]
    return insisted or [tracer for tracer in TRACERS if wishes.get(tracer.name) is None]
