# SPDX-License-Identifier: GPL-2.0-or-later
"""Read many VMs at once, so that none waits for another."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import Queue

from kvmeter.counters.running_vm import Vm
from kvmeter.counters.snapshot import Snapshot
from kvmeter.errors import KvmeterError


@dataclass(frozen=True)
class Reading:
    """A VM's snapshot, or why there is none."""

    vm: str
    snapshot: Snapshot | None = None
    error: str | None = None
    # What ran during a difference, if it was taken around a command.
    command: tuple[str, ...] = ()
    unix_time: float = field(default_factory=time.time)


def attempt(vm: Vm, read: Callable[[], Snapshot]) -> Reading:
    try:
        return Reading(vm.name, read())
    except KvmeterError as error:
        return Reading(vm.name, error=str(error))
    except OSError as error:
        return Reading(vm.name, error=f"cannot read {vm.name}: {error.strerror}")


def in_parallel(vms: Sequence[Vm], job: Callable[[Vm], Iterable[Reading]]) -> Iterator[Reading]:
    """Run `job` for each VM in a thread of its own, and give the readings as they come."""
    # Bounded, so that output which nobody reads holds the jobs up instead of filling memory.
    results: Queue[Reading | BaseException | None] = Queue(2 * len(vms))

    def run(vm: Vm) -> None:
        try:
            for reading in job(vm):
                results.put(reading)
        except BaseException as error:
            results.put(error)
        results.put(None)

    for vm in vms:
        threading.Thread(target=run, args=(vm,), daemon=True).start()
    for _ in vms:
        while result := results.get():
            if isinstance(result, BaseException):
                raise result
            yield result


def read_each(vms: Sequence[Vm], read: Callable[[Vm], Snapshot]) -> Iterator[Reading]:
    """One reading of each VM, the quickest first."""
    return in_parallel(vms, lambda vm: [attempt(vm, lambda: read(vm))])
