# SPDX-License-Identifier: GPL-2.0-or-later
"""Counters as Prometheus metrics. Every label but `vm` and `vcpu` has its values from this file.

The text is written here, since prometheus_client takes longer over the series of 1,000 VMs than
a whole scrape may take.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from kvmeter.counters import names
from kvmeter.counters.readings import Reading
from kvmeter.counters.snapshot import Snapshot, VcpuCounters
from kvmeter.output.terminal import printable

PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
# The lines of each family that has any. They are the same in both formats.
Metrics = Mapping[str, bytes]

_STOCK_EVENTS = (
    *names.STOCK_EXITS,
    *("pf_fixed", "tlb_flush", "irq_injections", "nmi_injections", "l1d_flush", "nested_run"),
    *("pf_emulate", "halt_attempted_poll", "halt_successful_poll", "halt_wakeup"),
)


@dataclass(frozen=True)
class _Family:
    name: str
    meaning: str
    label: str | None
    # The statistic behind each value of the label.
    statistics: Mapping[str, str]


def _without(prefix: str, statistics: Sequence[str], suffix: str = "") -> dict[str, str]:
    return {name.removeprefix(prefix).removesuffix(suffix): name for name in statistics}


_COUNTERS = (
    _Family("exits", "VM exits.", None, {"": "exits"}),
    _Family("reason_exits", "VM exits by reason.", "reason", _without("exit_", names.EXITS)),
    _Family(
        "reason_seconds",
        "Time that the host took to handle exits, while timing is on.",
        "reason",
        {reason: f"exit_{reason}_ns" for reason in names.CLASS_OF},
    ),
    _Family(
        "away_seconds",
        "Time in which a vCPU neither ran nor had an exit handled, while timing is on.",
        "state",
        _without("time_", names.AWAY, "_ns"),
    ),
    _Family(
        "l2_exits", "Exits of a nested guest.", "class", _without("l2_exits_", names.L2_CLASSES)
    ),
    _Family(
        "l2_reflected_exits",
        "Exits of a nested guest that its own hypervisor saw.",
        None,
        {"": "l2_exits_reflected"},
    ),
    _Family("bus_lock_exits", "Exits that reported a bus lock.", None, {"": "bus_lock_exits"}),
    _Family(
        "induced_exits",
        "The exits that traps caused.",
        "reason",
        _without("induced_exits_", names.INDUCED),
    ),
    _Family(
        "cr3_writes",
        "Writes to CR3, while they are observed.",
        "type",
        _without("cr3_writes_", ("cr3_writes_flush", "cr3_writes_noflush")),
    ),
    _Family("cr3_bit12_flips", "CR3 writes like those of PTI.", None, {"": "cr3_bit12_flips"}),
    _Family(
        "invpcids",
        "INVPCID instructions, while they are observed.",
        "type",
        _without("invpcid_", names.GROUPS["invpcid"]),
    ),
    _Family("invlpgs", "INVLPG instructions, while they are observed.", None, {"": "invlpg_insns"}),
    _Family("kvm_events", "Counters that any KVM has.", "event", _without("", _STOCK_EVENTS)),
    _Family(
        "halt_seconds",
        "Time in halts that have ended.",
        "phase",
        _without("halt_", ("halt_poll_success_ns", "halt_poll_fail_ns", "halt_wait_ns"), "_ns"),
    ),
    _Family("cpu_seconds", "Time that vCPUs ran on a host CPU.", None, {"": "cpu_ns"}),
    _Family("run_delay_seconds", "Time that vCPUs waited for a CPU.", None, {"": "run_delay_ns"}),
    _Family("throttled_seconds", "Time that a CPU quota held vCPUs.", None, {"": "throttled_ns"}),
)
_OTHERS = {
    "up": ("gauge", "Whether the VM could be read."),
    "libvirt_up": ("gauge", "Whether libvirt could list its domains."),
    "vm_info": ("gauge", "How the VM is read, and on what kind of host."),
    "vcpus": ("gauge", "The VM's vCPUs."),
    "observed_vcpus": ("gauge", "The vCPUs on which a group of counters is counting."),
    "trapping_vcpus": ("gauge", "The vCPUs that are slowed by traps."),
    "vcpu_exits": ("counter", "VM exits of each vCPU."),
}
_KINDS = _OTHERS | {family.name: ("counter", family.meaning) for family in _COUNTERS}
# One vCPU's row has these, in this order.
_STATISTICS = tuple(name for family in _COUNTERS for name in family.statistics.values())
_KNOWN = frozenset((*_STATISTICS, *names.ALL))
# A VM has restarted if one of these has fallen.
_SIGNS_OF_LIFE = (_STATISTICS.index("exits"), _STATISTICS.index("cpu_ns"))
_LABELS = "LABELS"
_Row = tuple[int, ...]
# A family, and some of its lines.
_Lines = tuple[str, str]


@functools.lru_cache(maxsize=16)
def _newer_reasons(statistics: tuple[str, ...]) -> list[str]:
    return [n for n in set(statistics) - _KNOWN if n.startswith("exit_") and "_hist" not in n]


def _row(vcpu: VcpuCounters) -> _Row:
    stats: Mapping[str, Any] = vcpu.stats
    # A reason that is newer than this program gets no label of its own.
    if newer := _newer_reasons(tuple(stats)):
        stats = dict(stats)
        for name in newer:
            other = "exit_other_ns" if name.endswith("_ns") else "exit_other"
            stats[other] = stats.get(other, 0) + stats[name]
    return tuple(map(stats.get, _STATISTICS, repeat(0)))


def _flagged(vcpus: Sequence[VcpuCounters], flag: str) -> int:
    return sum(bool(vcpu.stats.get(flag)) for vcpu in vcpus)


@dataclass(frozen=True)
class _Plan:
    """How to write a family's lines. Most VMs share it, and then have only numbers to put in."""

    family: str
    template: str
    # The places in a row of the numbers, and what to divide them by.
    places: list[int]
    divisor: float


@functools.lru_cache(maxsize=16)
def _plans(clock: str, statistics: tuple[str, ...], stopped: tuple[str, ...]) -> list[_Plan]:
    # A counter that has stopped counting would show a rate of 0.
    shown = {name for name in statistics if names.GROUP_OF.get(name) not in stopped}
    plans = []
    for family in _COUNTERS:
        is_time = family.name.endswith("_seconds")
        start = f"kvmeter_{family.name}_total{{" + (f'clock="{clock}",' if is_time else "")
        template, places = "", []
        for label, name in family.statistics.items():
            if name in shown:
                template += start + (f'{family.label}="{label}",' if family.label else "")
                template += f"{_LABELS}}} %r\n"
                places.append(_STATISTICS.index(name))
        if places:
            plans.append(_Plan(family.name, template, places, 1e9 if is_time else 1.0))
    return plans


def _counters(
    labels: str, clock: str, vcpus: Sequence[VcpuCounters], rows: Iterable[_Row]
) -> Iterator[_Lines]:
    totals = list(map(sum, zip(*rows, strict=True)))
    stopped = tuple(group for group in names.GROUPS if not _flagged(vcpus, f"observed_{group}"))
    for plan in _plans(clock, tuple(vcpus[0].stats), stopped):
        numbers = tuple([totals[place] / plan.divisor for place in plan.places])
        yield plan.family, (plan.template % numbers).replace(_LABELS, labels)


def _gauge(family: str, labels: str, value: int) -> _Lines:
    return family, f"kvmeter_{family}{{{labels}}} {float(value)}\n"


def _state(vm: str, snapshot: Snapshot) -> Iterator[_Lines]:
    host, vcpus = snapshot.host, snapshot.vcpus
    about = f'clock="{host.clock}",host="{host.kind}",source="{snapshot.sources[0]}"'
    yield _gauge("vm_info", f"{about},{vm}", 1)
    yield _gauge("vcpus", vm, len(vcpus))
    for group in names.GROUPS:
        if (flag := f"observed_{group}") in vcpus[0].stats:
            yield _gauge("observed_vcpus", f'group="{group}",{vm}', _flagged(vcpus, flag))
    if "trapping" in vcpus[0].stats:
        yield _gauge("trapping_vcpus", vm, _flagged(vcpus, "trapping"))
    for vcpu in vcpus:
        if (exits := vcpu.counter("exits")) is not None:
            line = f'kvmeter_vcpu_exits_total{{vcpu="{vcpu.index}",{vm}}} {float(exits)}\n'
            yield "vcpu_exits", line


@dataclass(frozen=True)
class VmSeries:
    vm: str
    error: str | None
    warnings: tuple[str, ...]
    # The text of each family.
    lines: list[tuple[str, bytes]]


class VmDigest:
    """Turns one VM's readings into series."""

    def __init__(self, per_vcpu: bool) -> None:
        self._per_vcpu = per_vcpu
        # With those of unplugged vCPUs. A sum without them would fall, which reads as a restart.
        self._rows: dict[int, _Row] = {}

    def __call__(self, reading: Reading) -> VmSeries:
        name = printable(reading.vm).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        vm, snapshot = f'vm="{name}"', reading.snapshot
        lines = [_gauge("up", vm, snapshot is not None)]
        if snapshot and snapshot.vcpus:
            lines += [*_state(vm, snapshot), *self._sums(vm, snapshot)]
        encoded = [(family, text.encode()) for family, text in lines if text]
        return VmSeries(reading.vm, reading.error, snapshot.warnings if snapshot else (), encoded)

    def _sums(self, vm: str, snapshot: Snapshot) -> Iterator[_Lines]:
        clock, rows = snapshot.host.clock, {vcpu.index: _row(vcpu) for vcpu in snapshot.vcpus}
        if self._per_vcpu:
            for vcpu in snapshot.vcpus:
                yield from _counters(f'vcpu="{vcpu.index}",{vm}', clock, [vcpu], [rows[vcpu.index]])
            return
        restarted = any(
            row[place] < self._rows.get(index, row)[place]
            for index, row in rows.items()
            for place in _SIGNS_OF_LIFE
        )
        self._rows = rows if restarted else self._rows | rows
        yield from _counters(vm, clock, snapshot.vcpus, self._rows.values())


def metrics(vms: Sequence[VmSeries], libvirt_up: bool | None) -> Metrics:
    lines: dict[str, list[bytes]] = {family: [] for family in _KINDS}
    if libvirt_up is not None:
        lines["libvirt_up"].append(f"kvmeter_libvirt_up {float(libvirt_up)}\n".encode())
    for family, text in chain.from_iterable(vm.lines for vm in vms):
        lines[family].append(text)
    return {family: b"".join(texts) for family, texts in lines.items() if texts}


def exposition(
    families: Metrics, content_type: str = PLAIN_TEXT, only: Collection[str] | None = None
) -> list[bytes]:
    """The parts of a reply. `only` has the names of the series that are wanted."""
    parts = []
    for family, lines in families.items():
        kind, meaning = _KINDS[family]
        series = f"kvmeter_{family}_total" if kind == "counter" else f"kvmeter_{family}"
        name = f"kvmeter_{family}" if content_type == OPENMETRICS else series
        if only is None or series in only:
            parts += [f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n".encode(), lines]
    return [*parts, b"# EOF\n"] if content_type == OPENMETRICS else parts
