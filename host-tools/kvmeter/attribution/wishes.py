# SPDX-License-Identifier: GPL-2.0-or-later
"""What the user asks of --by-code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvmeter.attribution.flame import check_target
from kvmeter.attribution.symbol_files import Placement, SymbolFile, read_symbols
from kvmeter.errors import LocatedError


@dataclass(frozen=True)
class CodeWishes:
    files: tuple[SymbolFile, ...] = ()
    # Whether a running guest's memory may be read.
    guest_memory: bool = False
    # Where to write flame graphs or folded stacks.
    flames: tuple[Path, ...] = ()


def _guest_symbols(path: Path) -> SymbolFile:
    if (file := read_symbols(path)).placement is Placement.BY_SECTION:
        cause = "only the guest knows where a module lies: give a copy of its /proc/kallsyms"
        raise LocatedError(path, None, cause)
    return file


def checked_wishes(
    symbols: Sequence[Path], guest_memory: bool, flames: Sequence[Path]
) -> CodeWishes:
    for path in flames:
        check_target(path)
    return CodeWishes(
        tuple(map(_guest_symbols, dict.fromkeys(symbols))), guest_memory, tuple(flames)
    )
