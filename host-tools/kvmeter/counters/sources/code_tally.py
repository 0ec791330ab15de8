# SPDX-License-Identifier: GPL-2.0-or-later
"""Add KVM's tracepoint events up by guest address too."""

from collections import defaultdict

from kvmeter.counters.code import Code
from kvmeter.counters.sources.code_sites import Site, rows_of
from kvmeter.counters.sources.exit_tally import ExitTally
from kvmeter.counters.sources.perf_stream import Subscriptions

# The guest chooses the addresses, so it must not choose how much memory they take.
KEPT_SITES = 16384


class CodeTally(ExitTally):
    def __init__(self) -> None:
        super().__init__()
        # The count and the time of each site.
        self._sums: defaultdict[Site, list[int]] = defaultdict(lambda: [0, 0])
        self._latest: dict[int, Site] = {}

    @property
    def subscriptions(self) -> Subscriptions:
        others = super().subscriptions
        return {
            **others,
            "kvm_exit": (("guest_rip", *others["kvm_exit"][0]), self._exit_at),
            "kvm_nested_vmexit": ((), self._nested_exit),
        }

    def _fold_rare_sites(self) -> None:
        for site in sorted(self._sums, key=lambda site: -self._sums[site][0])[KEPT_SITES:]:
            count, time = self._sums.pop(site)
            rest = self._sums[Site(site.reason, None)]
            rest[:] = rest[0] + count, rest[1] + time

    def _exit_at(
        self, tid: int, time: int, rip: int, code: int, isa: int, info: int, vector: int | None
    ) -> None:
        self._exit(tid, time, code, isa, info, vector)
        if reason := self._threads[tid].reason:
            if len(self._sums) >= 2 * KEPT_SITES:
                self._fold_rare_sites()
            self._latest[tid] = site = Site(reason, rip)
            self._sums[site][0] += 1

    def _kept(self, site: Site) -> list[int]:
        return self._sums[site if site in self._sums else Site(site.reason, None)]

    def _nested_exit(self, tid: int, _time: int) -> None:
        """This follows an exit that came from a guest of the guest."""
        if self._threads[tid].reason:
            self._kept(self._latest[tid])[0] -= 1
            self._latest[tid] = site = self._latest[tid]._replace(l2=True)
            self._sums[site][0] += 1

    def _entry(self, tid: int, time: int, vcpu_id: int) -> None:
        if (thread := self._threads[tid]).reason:
            self._kept(self._latest[tid])[1] += max(time - thread.since, 0)
        super()._entry(tid, time, vcpu_id)

    def code(self) -> Code:
        return Code(rows_of(self._sums), exact=not self.lost)
