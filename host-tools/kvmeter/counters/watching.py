# SPDX-License-Identifier: GPL-2.0-or-later
"""Keep the latest interval of each VM at hand, while VMs come and go."""

import threading
import time
from dataclasses import dataclass

from kvmeter.counters.readings import Reading, intervals
from kvmeter.counters.sampling import Sampler
from kvmeter.counters.selection import Selection

# So that one who is watching sees that it has gone.
_LINGER_SECONDS = 10


@dataclass
class _Watched:
    listed_at: float
    latest: Reading | None = None
    dropped: bool = False


class Watch:
    """Its threads run until the program ends."""

    def __init__(self, selection: Selection, seconds: float, perf: bool | None) -> None:
        self._selection, self._seconds, self._perf = selection, seconds, perf
        self._vms: dict[str, _Watched] = {}
        self._has_worked = False
        threading.Thread(target=self._discover, daemon=True).start()

    def latest(self) -> dict[str, Reading | None]:
        """None for a VM whose first interval has not ended."""
        return {name: watched.latest for name, watched in self._vms.copy().items()}

    def obstacle(self) -> str | None:
        """Why there has been nothing to show, once everything has been tried."""
        readings = list(self.latest().values())
        if self._has_worked or None in readings:
            return None
        failures = [self._selection.failure, *(reading.error for reading in readings if reading)]
        return next((str(failure) for failure in failures if failure), None)

    def _discover(self) -> None:
        while True:
            vms = self._selection.vms()
            now = time.monotonic()
            new = [vm for vm in vms if vm.name not in self._vms]
            # All at once, or the first to fail would seem to be the only one.
            self._vms = self._vms | {vm.name: _Watched(now) for vm in new}
            for vm in new:
                job = (Sampler(vm, self._perf), self._vms[vm.name])
                threading.Thread(target=self._follow, args=job, daemon=True).start()
            for vm in vms:
                self._vms[vm.name].listed_at = now
            for name, watched in self._vms.copy().items():
                if now - watched.listed_at > _LINGER_SECONDS:
                    watched.dropped = True
                    del self._vms[name]
            time.sleep(max(self._seconds, 1))

    def _follow(self, sampler: Sampler, watched: _Watched) -> None:
        for reading in intervals(sampler, self._seconds, wait_for_vm=True):
            self._has_worked |= reading.snapshot is not None
            watched.latest = reading
            if watched.dropped:
                return
