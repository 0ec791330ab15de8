# SPDX-License-Identifier: GPL-2.0-or-later
"""KVM's binary statistics: a row of numbers for each vCPU, and columns that name them.

The kernel's Documentation/virt/kvm/api.rst gives the layout, under KVM_GET_STATS_FD.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

from kvmeter.counters.snapshot import Value
from kvmeter.vm.qmp_replies import Column

_HEADER = struct.Struct("=6I")
_UNIT_MASK, _UNIT_BOOLEAN = 0xF0, 0x40
_VALUE_BYTES = 8


class Columns:
    """All the VMs of a host have the same, so make it once and keep it."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.width = max((column.first + column.size for column in columns), default=0)
        self.names = [column.name for column in columns]
        self.places = [slice(c.first, c.first + c.size) if c.size > 1 else c.first for c in columns]
        self.booleans = [c.name for c in columns if c.boolean and c.size == 1]


def named_values(columns: Columns, row: list[Any]) -> dict[str, Value]:
    stats = dict(zip(columns.names, map(row.__getitem__, columns.places), strict=True))
    for name in columns.booleans:
        stats[name] = bool(stats[name])
    return stats


def columns_of(file: bytes) -> Columns:
    _, name_bytes, count, _, start, _ = _HEADER.unpack_from(file)
    layout = f"=IhHII{name_bytes}s"
    return _described(layout, file[start : start + count * struct.calcsize(layout)])


@functools.lru_cache(maxsize=4)
def _described(layout: str, descriptors: bytes) -> Columns:
    return Columns(
        [
            Column(
                name.partition(b"\0")[0].decode(),
                offset // _VALUE_BYTES,
                size,
                flags & _UNIT_MASK == _UNIT_BOOLEAN,
            )
            for flags, _, size, offset, _, name in struct.iter_unpack(layout, descriptors)
        ]
    )


def row_of(file: bytes) -> list[int]:
    *_, start = _HEADER.unpack_from(file)
    return memoryview(file)[start:].cast("Q").tolist()
