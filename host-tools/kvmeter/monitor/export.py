# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter export: read every VM at each scrape."""

import sys
import threading
import time

from kvmeter.counters.following import Follower
from kvmeter.counters.live import Reading, Selection, Vm
from kvmeter.counters.readings import Readers, attempt
from kvmeter.errors import KvmeterError
from kvmeter.monitor.prometheus import Metrics, VmDigest, VmSeries, exposition, metrics
from kvmeter.output.terminal import one_line
from kvmeter.progress import log

# What a VM that failed the last time may add to a scrape.
_SECOND_CHANCE_SECONDS = 0.25


class Exporter:
    def __init__(
        self, selection: Selection, per_vcpu: bool, bpf: bool | None = None, timing: bool = False
    ) -> None:
        self._bpf, self._timing = bpf, timing
        self._followers: dict[str, Follower] = {}
        self._selection, self._per_vcpu = selection, per_vcpu
        self._readers = Readers(self._read)
        self._digests: dict[str, VmDigest] = {}
        self._latest: dict[str, VmSeries] = {}
        self._said: set[str] = set()
        self._one_reading = threading.Lock()
        self._metrics: Metrics = {}
        self._read_at = 0.0

    def _read(self, vm: Vm) -> None:
        digest = self._digests.setdefault(vm.name, VmDigest(self._per_vcpu))
        follower = self._followers.setdefault(vm.name, Follower(self._bpf, self._timing))
        self._latest[vm.name] = digest(attempt(vm, lambda: follower.snapshot(vm)))

    def _poll(self, vms: list[Vm]) -> list[VmSeries]:
        """A silent VM delays only the first scrape that finds it so."""
        failed = {name for name, series in self._latest.copy().items() if series.error}
        self._digests = {vm.name: digest for vm in vms if (digest := self._digests.get(vm.name))}
        self._followers = {vm.name: kept for vm in vms if (kept := self._followers.get(vm.name))}
        self._latest = {}
        healthy = self._readers.start((vm for vm in vms if vm.name not in failed), quick=True)
        doubtful = self._readers.start(vm for vm in vms if vm.name in failed)
        now = time.monotonic()
        # This is just past the VM's own deadline, whose message says more than ours.
        self._readers.wait(healthy, now, self._selection.seconds + _SECOND_CHANCE_SECONDS)
        self._readers.wait(doubtful, now, _SECOND_CHANCE_SECONDS)
        for name in [vm.name for vm in vms if vm.name not in self._latest]:
            silent = Reading(name, error=f"{name} did not answer in time")
            self._latest.setdefault(name, VmDigest(self._per_vcpu)(silent))
        return [self._latest[vm.name] for vm in vms]

    def _say_news(self, vms: list[VmSeries]) -> None:
        """Each trouble is logged when it begins, and not at every scrape."""
        news = {f"down {vm.vm}": vm.error for vm in vms if vm.error}
        news |= {text: text for vm in vms for text in vm.warnings}
        selection = self._selection
        if selection.failure:
            news["libvirt"] = str(selection.failure)
        elif not vms:
            news["none"] = str(selection.nothing_found())
        elif selection.doubt:
            news["doubt"] = selection.doubt
        for key, message in news.items():
            if key not in self._said:
                log.info("%s", one_line(message))
        self._said = set(news)

    def scrape(self) -> Metrics:
        """Scrapes that overlap share one reading."""
        asked_at, selection = time.monotonic(), self._selection
        with self._one_reading:
            if self._read_at < asked_at:
                # The old text goes first, or memory would have to hold both.
                self._metrics = {}
                self._say_news(vms := self._poll(selection.vms()))
                libvirt_up = not selection.failure if selection.all_domains else None
                self._metrics, self._read_at = metrics(vms, libvirt_up), time.monotonic()
            return self._metrics

    def print_once(self) -> None:
        """It is an error, after the metrics, if no VM could be read."""
        self._said.add("none")
        sys.stdout.buffer.writelines(exposition(self.scrape()))
        if not self._latest:
            raise self._selection.nothing_found()
        if all(series.error for series in self._latest.copy().values()):
            raise KvmeterError("no VM could be read")
