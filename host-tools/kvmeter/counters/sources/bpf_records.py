# SPDX-License-Identifier: GPL-2.0-or-later
"""The structures that we share with bpf_program/exits.c, and the counters that they stand for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from ctypes import Structure, c_uint8, c_uint32, c_uint64
from operator import sub
from typing import Any, ClassVar

from kvmeter.counters import names
from kvmeter.counters.reason_codes import COARSE, Vendor, reason_of_code
from kvmeter.counters.snapshot import Access, AccessKind, Value, VcpuCounters, sum_accesses

_REASONS, _DETAILS, _CODES, _BUCKETS = 59, 64, 0x410, 32
KEPT_ADDRESSES = 256
_ADDRESS_BITS, _KIND_BITS = 61, 3
_KINDS = (AccessKind.CPUID, AccessKind.PORT, AccessKind.MSR, AccessKind.MMIO)
_AWAY = ("time_halted_ns", "time_userspace_ns", "time_preempted_ns", "time_blocked_ns")
_NMI_VECTOR, _NMI_TYPE = 2, 2 << 8
_COARSE = ("cr_access", "exception_or_nmi", "msr_access", "tdp_fault_or_misconfig")
# The program knows these by their places. No tracepoint fires for invalid_state.
_KNOWN = ("", *_COARSE, "cpuid", "other", "entry_failed")
_NUMBERED = (*_KNOWN, *sorted(names.CLASS_OF.keys() - {*_KNOWN, "invalid_state"}))
_CLASSES = tuple(names.HISTOGRAMS)


class Config(Structure):
    _fields_ = (
        ("intel", c_uint8),
        ("detailed", c_uint8),
        ("by_code", c_uint8 * _CODES),
        ("by_detail", c_uint8 * _DETAILS * len(_COARSE)),
        ("class_of", c_uint8 * _REASONS),
        ("bit_length", c_uint8 * 256),
    )


class _Access(Structure):
    _fields_ = tuple((name, c_uint64) for name in ("key", "weight", "inherited", "ns"))


class Record(Structure):
    _fields_: ClassVar[Sequence[tuple[str, Any]]] = (
        ("pointers", c_uint64 * 2),
        ("thread", c_uint32),
        ("process", c_uint32),
        ("state", c_uint64 * 2),
        ("exits", c_uint64 * _REASONS),
    )


class Details(Record):
    """With times and addresses, each record goes on with these."""

    _fields_ = (
        ("open_exit", c_uint64 * 7),
        ("away_ns", c_uint64 * len(_AWAY)),
        ("ns", c_uint64 * _REASONS),
        ("histograms", c_uint64 * _BUCKETS * len(_CLASSES)),
        ("accesses", _Access * (KEPT_ADDRESSES + (1 << _KIND_BITS))),
    )


def _number(reason: str) -> int:
    return _NUMBERED.index(reason if reason in _NUMBERED else "other")


def config_for(vendor: Vendor, detailed: bool) -> Config:
    """The program names no reason by itself, so that it agrees with every other source."""
    config = Config(vendor is Vendor.INTEL, detailed)
    for code in range(_CODES):
        config.by_code[code] = _number(reason := reason_of_code(vendor, code))
        for detail in range(_DETAILS) if reason in COARSE else ():
            interruption = detail | (_NMI_TYPE if detail == _NMI_VECTOR else 0)
            split = reason_of_code(vendor, code, detail, interruption)
            config.by_detail[_COARSE.index(reason)][detail] = _number(split)
    for number, reason in enumerate(_NUMBERED):
        config.class_of[number] = _CLASSES.index(names.CLASS_OF.get(reason, "other"))
    config.bit_length[:] = [byte.bit_length() for byte in range(256)]
    return config


def _table(details: Details) -> tuple[Counter[int], Counter[int], Counter[int], Counter[int]]:
    """Counts and times by key, and then their totals by kind and direction."""
    counts, times, all_counts, all_times = (Counter[int]() for _ in range(4))
    for place, entry in enumerate(details.accesses):
        if entry.weight:
            is_kept = place < KEPT_ADDRESSES
            kind = entry.key >> _ADDRESS_BITS if is_kept else place - KEPT_ADDRESSES
            all_counts[kind] += (count := max(entry.weight - entry.inherited, 0))
            all_times[kind] += entry.ns
            if is_kept:
                counts[entry.key], times[entry.key] = count, entry.ns
    return counts, times, all_counts, all_times


def _accesses(now: Details, before: Details) -> Iterator[Access]:
    """An address that was evicted meanwhile loses a part of its count to "other"."""
    counts, times, rest, rest_ns = map(sub, _table(now), _table(before))
    for key, count in counts.items():
        kind, address = divmod(key, 1 << _ADDRESS_BITS)
        rest[kind] -= count
        rest_ns[kind] -= times[key]
        yield Access(_KINDS[kind >> 1], address, bool(kind & 1), count, times[key])
    for kind, count in rest.items():
        if count > 0:
            yield Access(_KINDS[kind >> 1], None, bool(kind & 1), count, max(rest_ns[kind], 0))


def counters(index: int, now: Record, before: Record, addresses: bool) -> VcpuCounters:
    """What a vCPU did between two copies of its record."""
    exits = list(map(sub, now.exits[:], before.exits[:]))
    # A coarse reason is counted only if the exit's details could not be read.
    shown = {
        f"exit_{reason}": number
        for number, reason in enumerate(_NUMBERED)
        if reason in names.CLASS_OF or (reason and exits[number])
    }
    stats: dict[str, Value] = {name: exits[number] for name, number in shown.items()}
    stats["exits"] = sum(exits[1:])
    if not (isinstance(now, Details) and isinstance(before, Details)):
        return VcpuCounters(index, stats)
    ns = list(map(sub, now.ns[:], before.ns[:]))
    stats |= {f"{name}_ns": ns[number] for name, number in shown.items()}
    stats |= zip(_AWAY, map(sub, now.away_ns, before.away_ns), strict=True)
    for name, ends, starts in zip(_CLASSES, now.histograms, before.histograms, strict=True):
        stats[names.HISTOGRAMS[name]] = list(map(sub, ends[:], starts[:]))
    stats |= {"observed_timing": True, "observed_timing_changes": 0}
    accesses = sum_accesses(_accesses(now, before)) if addresses else None
    return VcpuCounters(index, stats, accesses=accesses)
