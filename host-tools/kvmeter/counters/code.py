# SPDX-License-Identifier: GPL-2.0-or-later
"""Exits by the guest code that made them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

# A 64-bit kernel keeps the addresses from here up to itself.
UPPER_HALF = 1 << 63


class Mode(StrEnum):
    KERNEL = "kernel"
    USER = "user"


@dataclass(frozen=True)
class CodeRow:
    """The exits of one reason at one instruction. What is not known is None."""

    # Without the prefix "exit_".
    reason: str
    mode: Mode | None
    # None stands for all the addresses that were not kept apart.
    address: int | None
    count: int
    # From each exit to the next entry, less halts.
    time_ns: int | None = None
    function: str | None = None
    # The kernel module or the program that the function is in.
    module: str | None = None
    process: str | None = None
    # The nearest comes first.
    callers: tuple[str, ...] | None = None
    # Whether the address is in a guest of the guest, which the guest's symbols do not describe.
    l2: bool = False

    @property
    def place(self) -> str:
        """The function and its module, or else the address."""
        if self.function:
            return f"{self.function} [{self.module}]" if self.module else self.function
        if self.address is None:
            return "other"
        return f"{self.address:#x} in L2" if self.l2 else f"{self.address:#x}"


@dataclass(frozen=True)
class Code:
    # The most frequent comes first.
    rows: tuple[CodeRow, ...]
    # False if events were lost or sampled.
    exact: bool = True
    # What the reader should know, such as why there are no names. Each is a sentence.
    notes: tuple[str, ...] = ()
    # Why each file of symbols that contradicts the guest was not used.
    refused: tuple[str, ...] = ()


def sum_rows(rows: Iterable[CodeRow]) -> tuple[CodeRow, ...]:
    """Add up the rows that differ only in count and time, and put the most frequent first."""
    sums: dict[CodeRow, CodeRow] = {}
    for row in rows:
        key = replace(row, count=0, time_ns=None)
        if other := sums.get(key):
            time = None
            if row.time_ns is not None and other.time_ns is not None:
                time = row.time_ns + other.time_ns
            row = replace(row, count=row.count + other.count, time_ns=time)
        sums[key] = row
    return tuple(sorted(sums.values(), key=lambda row: -row.count))


def by_function(rows: Iterable[CodeRow]) -> tuple[CodeRow, ...]:
    """Add up the addresses of each function that has a name."""
    return sum_rows(replace(row, address=None) if row.function else row for row in rows)
