# SPDX-License-Identifier: GPL-2.0-or-later
"""Read every VM on request and within one deadline, again and again, as an exporter does."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from kvmeter.counters.readings import Reading, attempt
from kvmeter.counters.running_vm import Vm
from kvmeter.counters.selection import Selection

# More replies in hand at once would only take memory. A VM that is slow to answer does not count.
_AT_ONCE = 4
_SLOW_SECONDS = 0.02
# What a VM that failed the last time may add to a poll.
_SECOND_CHANCE_SECONDS = 0.25
_T = TypeVar("_T")


class _Reader(Generic[_T]):
    def __init__(self, vm: Vm, digest: Callable[[Reading], _T]) -> None:
        self.failed = False
        self.thread = threading.Thread()
        self._vm, self._digest = vm, digest
        self._result: _T | None = None

    def start(self, turns: threading.Semaphore) -> None:
        has_turn = not self.failed and turns.acquire(timeout=_SLOW_SECONDS)

        def read() -> None:
            try:
                reading = attempt(self._vm, self._vm.snapshot)
                self._result, self.failed = self._digest(reading), not reading.snapshot
            finally:
                if has_turn:
                    turns.release()

        self.thread = threading.Thread(target=read, daemon=True)
        self._result = None
        self.thread.start()

    def take(self) -> _T:
        result, self._result = self._result, None
        if result is not None:
            return result
        self.failed = True
        name = self._vm.name
        return self._digest(Reading(name, error=f"{name} did not answer in time"))


class Poller(Generic[_T]):
    """Each VM gets a digest of its own, which keeps what is wanted of its readings as they come."""

    def __init__(
        self, selection: Selection, new_digest: Callable[[], Callable[[Reading], _T]]
    ) -> None:
        self._selection, self._new_digest = selection, new_digest
        self._readers: dict[str, _Reader[_T]] = {}

    def poll(self) -> list[_T]:
        """A silent VM delays only the first poll that finds it so. Not for two threads at once."""
        self._readers = {
            vm.name: self._readers.get(vm.name) or _Reader(vm, self._new_digest())
            for vm in self._selection.vms()
        }
        turns = threading.Semaphore(_AT_ONCE)
        started = []
        for reader in self._readers.values():
            if not reader.thread.is_alive():
                # Just past the VM's own deadline, whose message says more than ours.
                patience = _SECOND_CHANCE_SECONDS + self._selection.seconds * (not reader.failed)
                reader.start(turns)
                started.append((reader, time.monotonic() + patience))
        for reader, end in started:
            reader.thread.join(max(0, end - time.monotonic()))
        return [reader.take() for reader in self._readers.values()]
