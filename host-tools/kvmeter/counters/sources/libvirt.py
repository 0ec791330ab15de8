# SPDX-License-Identifier: GPL-2.0-or-later
"""Read a libvirt domain's counters on a read-only connection, which does not taint it."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvmeter.counters.running_vm import (
    Configuration,
    NoStatisticsError,
    NotAcceleratedError,
    Session,
    Vm,
    polling_warnings,
)
from kvmeter.counters.snapshot import Regions, Snapshot, Value, VcpuCounters
from kvmeter.counters.sources.proc import contention_of, with_contention
from kvmeter.counters.sources.processes import LocalProcess, qemu_with_uuid
from kvmeter.counters.sources.qmp import read_regions
from kvmeter.counters.sources.virsh import Virsh, VirshMonitor
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline
from kvmeter.hosts.info import UNKNOWN_HOST, HostInfo, marked_lab, this_machine
from kvmeter.output.terminal import one_line
from kvmeter.progress import log
from kvmeter.vm.qmp import SILENCE_SECONDS

# libvirt's own fields, such as vcpu.0.time, have no such suffix.
_STATISTIC = re.compile(
    r"^\s*vcpu\.(\d{1,6})\.(\w+)\.(?:sum|cur|max)=(\d{1,20}|yes|no)\s*$", re.M | re.ASCII
)
_BOOLEANS = {"yes": True, "no": False}
_IDLE_ATTEMPTS = 3


def parse_domstats(text: str) -> tuple[VcpuCounters, ...]:
    """KVM's statistics in what `virsh domstats` prints for one domain."""
    vcpus: defaultdict[int, dict[str, Value]] = defaultdict(dict)
    for index, name, value in _STATISTIC.findall(text):
        vcpus[int(index)][sys.intern(name)] = _BOOLEANS[value] if value in _BOOLEANS else int(value)
    return tuple(VcpuCounters(index, vcpus[index]) for index in sorted(vcpus))


@dataclass(frozen=True)
class _Run:
    """What holds from a domain's start to its stop."""

    domain_id: str
    uuid: str
    on_kvm: bool
    host: HostInfo
    process: LocalProcess | None
    warnings: tuple[str, ...]


class LibvirtVm(Vm):
    commands_taint = True

    def __init__(
        self,
        domain: str,
        uri: str | None = None,
        seconds: float = SILENCE_SECONDS,
        name: str | None = None,
    ) -> None:
        """`domain` is a name, an id or a UUID, as virsh takes it. `name` is what to call it."""
        super().__init__(name or domain, seconds)
        self._domain = domain
        self._virsh = Virsh(uri, seconds)
        self._run: _Run | None = None

    def _ask(self, *commands: str, then: tuple[str, ...] = ()) -> str:
        domain = f"--domain={self._domain}"
        words = [*([*command.split(), domain] for command in commands), *([w] for w in then)]
        return self._virsh.run(f"domain {self.name}", *words)

    def _describe(self) -> _Run:
        text = self._ask("dumpxml", then=("version",))
        opening = re.match(r"<domain type='(\w+)' id='(\d+)'", text)
        uuid = re.search(r"<uuid>(.*?)</uuid>", text)
        if not opening or not uuid:
            raise KvmeterError(f"domain {self.name} is not running")
        if opening[1] not in ("kvm", "qemu"):
            raise KvmeterError(f"domain {self.name} is of type {opening[1]}, and not QEMU's")
        process = qemu_with_uuid(uuid[1])
        host = marked_lab(text) or (this_machine() if process else UNKNOWN_HOST)
        # That of libvirt's default QEMU, which is nearly always the domain's too.
        version = re.search(r"^Running hypervisor: QEMU (\d+)\.(\d+)", text, re.M)
        warnings = polling_warnings(tuple(map(int, version.groups())) if version else ())
        self._run = _Run(opening[2], uuid[1], opening[1] == "kvm", host, process, warnings)
        return self._run

    def snapshot(self) -> Snapshot:
        deadline = Deadline(self.seconds)
        run = self._run or self._describe()
        idle_attempts = 0
        while True:
            contention = contention_of(run.process)
            # Without --nowait, each reading of a hung QEMU would tie up a worker of libvirtd.
            try:
                text = self._ask("domid", "domcontrol", "domstats --vcpu --nowait", "domid")
            except KvmeterError:
                self._run = None
                raise
            now = time.monotonic_ns()
            if len(words := text.split()) < 3:
                raise KvmeterError(f"virsh said nothing of domain {self.name}")
            first_id, state, *_, last_id = words
            if {first_id, last_id} != {run.domain_id}:
                self._run = None
                run = self._describe()
            elif not run.on_kvm:
                raise NotAcceleratedError(self.name)
            elif vcpus := parse_domstats(text):
                epoch, timestamp = f"{run.uuid}-{run.domain_id}", now if run.process else None
                sources = ("libvirt",)
                read = Snapshot(run.host, vcpus, epoch, timestamp, None, sources, run.warnings, now)
                return with_contention(read, contention)
            elif state == "ok" and (idle_attempts := idle_attempts + 1) == _IDLE_ATTEMPTS:
                raise NoStatisticsError(
                    f"libvirt has no KVM statistics for domain {self.name}: "
                    "that needs libvirt 8.9, QEMU 7.1 and Linux 5.14"
                )
            if deadline.passed:
                raise KvmeterError(
                    f"the monitor of domain {self.name} was busy for {self.seconds:g} s: "
                    "see virsh domcontrol"
                )
            time.sleep(0.05)

    def process(self) -> LocalProcess | None:
        return (self._run or self._describe()).process

    def configuration(self) -> Configuration:
        return Configuration("libvirt", self._ask("dumpxml"))

    @contextmanager
    def connect(self) -> Iterator[Session]:
        host = self._describe().host
        log.info("This uses the monitor of %s, which libvirt notes as a taint", one_line(self.name))
        yield Session(VirshMonitor(self._virsh, self._domain), host, self.snapshot)

    def regions(self) -> Regions:
        with self.connect() as session:
            return read_regions(session.monitor)
