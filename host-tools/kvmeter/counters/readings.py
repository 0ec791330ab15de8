# SPDX-License-Identifier: GPL-2.0-or-later
"""Read many VMs at once, so that none waits for another."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import Queue

from kvmeter.counters.running_vm import Vm
from kvmeter.counters.sampling import Sampler
from kvmeter.counters.snapshot import CountersResetError, Snapshot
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


def _failure(vm: Vm, error: KvmeterError | OSError) -> Reading:
    message = str(error)
    return Reading(vm.name, error=message if vm.name in message else f"{vm.name}: {message}")


def attempt(vm: Vm, read: Callable[[], Snapshot]) -> Reading:
    try:
        return Reading(vm.name, read())
    except (KvmeterError, OSError) as error:
        return _failure(vm, error)


def intervals(sampler: Sampler, seconds: float, wait_for_vm: bool = False) -> Iterator[Reading]:
    """Through restarts, without end; but for a VM that never answers, only if `wait_for_vm`."""
    while True:
        started = time.monotonic()
        try:
            reading = Reading(sampler.vm.name, sampler.interval(seconds))
        except (KvmeterError, OSError) as error:
            yield _failure(sampler.vm, error)
            if not wait_for_vm and not isinstance(error, CountersResetError):
                return
            time.sleep(max(0, started + seconds - time.monotonic()))
        else:
            yield reading
        wait_for_vm = True


def in_parallel(vms: Sequence[Vm], job: Callable[[Vm], Iterable[Reading]]) -> Iterator[Reading]:
    """Start `job` for each VM in a thread of its own, and give the readings as they come."""
    # Bounded, so that output which nobody reads holds the jobs up instead of filling memory.
    results: Queue[Reading | BaseException | None] = Queue(2 * len(vms))

    def run(vm: Vm) -> None:
        try:
            for reading in job(vm):
                results.put(reading)
        except BaseException as error:
            results.put(error)
        results.put(None)

    def collect() -> Iterator[Reading]:
        for _ in vms:
            while result := results.get():
                if isinstance(result, BaseException):
                    raise result
                yield result

    for vm in vms:
        threading.Thread(target=run, args=(vm,), daemon=True).start()
    return collect()


def read_each(vms: Sequence[Vm], read: Callable[[Vm], Snapshot]) -> Iterator[Reading]:
    """One reading of each VM, the quickest first."""
    return in_parallel(vms, lambda vm: [attempt(vm, lambda: read(vm))])


def _check_alive(vm: Vm) -> Iterator[Reading]:
    try:
        vm.process()
    except (KvmeterError, OSError) as error:
        yield _failure(vm, error)


def around(samplers: Sequence[Sampler], action: Callable[[], object]) -> Iterator[Reading]:
    """What each VM does while `action` runs, in this thread. It is not run if none can be read."""
    by_name = {sampler.vm.name: sampler for sampler in samplers}
    # Or the others would be counting while we wait for a silent one.
    if len(samplers) > 1:
        for failure in in_parallel([sampler.vm for sampler in samplers], _check_alive):
            del by_name[failure.vm]
            yield failure
    settled, done = threading.Semaphore(0), threading.Event()
    counting = set()

    def measure(vm: Vm) -> Snapshot:
        def wait() -> None:
            counting.add(vm.name)
            settled.release()
            done.wait()

        try:
            return by_name[vm.name].around(wait)
        finally:
            if vm.name not in counting:
                settled.release()

    readings = read_each([sampler.vm for sampler in by_name.values()], measure)
    for _ in by_name:
        settled.acquire()
    try:
        if counting:
            action()
    finally:
        done.set()
    yield from readings
