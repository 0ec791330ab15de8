# SPDX-License-Identifier: GPL-2.0-or-later
"""All that is known of one VM, put together from the files that someone brought."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from kvmeter.counters.code import Code
from kvmeter.doctor.evidence.activity import Activity
from kvmeter.doctor.evidence.config import VmConfig
from kvmeter.doctor.evidence.cpu_info import CpuInfo
from kvmeter.errors import KvmeterError

_MOST_HOSTS = 100


@dataclass(frozen=True)
class Case:
    # One guest, or the same guest under two CPU models.
    guests: tuple[CpuInfo, ...] = ()
    # Its host, and any that it may migrate to.
    hosts: tuple[CpuInfo, ...] = ()
    config: VmConfig | None = None
    activities: tuple[Activity, ...] = ()
    vm: str | None = None
    # doctor watched it run, so can be asked to look closer.
    running: bool = False
    # Its exits by guest code, if the user has given a way to name that.
    code: Code | None = None

    def hosts_have(self, flag: str) -> bool | None:
        return _of_all([host.has(flag) for host in self.hosts])

    @property
    def hosts_are_immune(self) -> bool | None:
        return _of_all([host.vendor == "amd" or host.meltdown_immune for host in self.hosts])

    @property
    def host_vendor(self) -> str | None:
        return next((host.vendor for host in self.hosts if host.vendor), None)

    @property
    def windows(self) -> bool | None:
        # Only Linux has the files that describe a guest.
        return False if self.guests else self.config.windows if self.config else None

    @property
    def may_be_windows(self) -> bool:
        return bool(
            self.windows or (self.windows is None and self.config and self.config.enlightened)
        )

    def signs(self, name: str) -> list[tuple[str, int]]:
        """Where a log, top or QEMU's monitor has shown this, and how often."""
        logs = (activity for activity in self.activities if activity.is_log)
        return [(log.origin, log.counters[name]) for log in logs if name in log.counters]

    def offers(self, flag: str) -> bool | None:
        return self.config.offers(flag) if self.config else None

    def completed_by(self, brought: "Case") -> "Case":
        """A running VM, with files about it. What it really has overrides what they ask for."""
        config = self.config
        if config and brought.config:
            config = replace(
                brought.config,
                uses_kvm=config.uses_kvm,
                emulated_because=config.emulated_because,
                effective=config.effective,
                vendor=config.vendor or brought.config.vendor,
                notes=config.notes + brought.config.notes,
            )
        hosts, activities = self.hosts + brought.hosts, self.activities + brought.activities
        return replace(
            self, guests=brought.guests, hosts=hosts, config=config, activities=activities
        )


def _of_all(answers: Sequence[bool | None]) -> bool | None:
    if False in answers:
        return False
    return True if answers and None not in answers else None


def _emulated(activity: Activity) -> Activity:
    host = replace(activity.host, emulated=True, virtual=True)
    return replace(activity, host=host, parts=tuple(map(_emulated, activity.parts)))


def sort_into_cases(
    guests: Sequence[CpuInfo],
    hosts: Sequence[CpuInfo],
    configs: Sequence[VmConfig],
    activities: Sequence[Activity],
) -> list[Case]:
    """One case, unless the files name several VMs. Then each gets what bears its name."""
    if len(guests) > 2:
        raise KvmeterError(
            f"--guest-info describes {len(guests)} different CPUs, the third in "
            f"{guests[2].origin}: give one guest, or two to compare"
        )
    if len(hosts) > _MOST_HOSTS:
        raise KvmeterError(f"--host-info describes over {_MOST_HOSTS} different CPUs: give fewer")
    if any(host.emulated for host in hosts):
        # Pasted times do not say that they are an emulator's, but the host's CPU does.
        activities = [_emulated(activity) for activity in activities]
    shared = Case(hosts=tuple(hosts))
    watched = list(dict.fromkeys(activity.vm for activity in activities if activity.vm))
    configured = [config.name for config in configs]
    is_same_vm = not watched or not any(configured) or watched == configured
    if len(configs) <= 1 and len(watched) <= 1 and is_same_vm:
        config = configs[0] if configs else None
        name = next(iter([*watched, *configured]), None)
        return [Case(tuple(guests), tuple(hosts), config, tuple(activities), name)]

    named: dict[str, tuple[Activity, ...]] = {}
    for name, seen in groupby(sorted(activities, key=lambda a: a.vm or ""), lambda a: a.vm or ""):
        named[name] = tuple(seen)
    nameless = named.pop("", ())
    cases = [
        replace(shared, config=c, vm=c.name or c.origin, activities=named.pop(c.name or "", ()))
        for c in configs
    ]
    cases += [replace(shared, vm=name, activities=named[name]) for name in watched if name in named]
    if len(configs) == 1:
        cases[0] = replace(
            cases[0], guests=tuple(guests), activities=cases[0].activities + nameless
        )
    elif guests or nameless:
        cases.insert(0, replace(shared, guests=tuple(guests), activities=nameless))
    return cases
