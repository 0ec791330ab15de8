# SPDX-License-Identifier: GPL-2.0-or-later
"""Name exits from the symbols of a user program, or of a guest that has no operating system."""

import math
from collections import defaultdict
from collections.abc import Sequence

from kvmeter.attribution import instructions
from kvmeter.attribution.memory import PAGE
from kvmeter.attribution.symbol_files import MisfitError, Placement, SymbolFile
from kvmeter.attribution.symbols import Symbol
from kvmeter.counters.code import UPPER_HALF, CodeRow, Mode
from kvmeter.output.terminal import printable

# Where Linux loads each kind of file that can be moved.
_AREAS = {
    Placement.MOVABLE_PROGRAM: range(0x5500_0000_0000, 0x6F00_0000_0000),
    Placement.LIBRARY: range(0x6F00_0000_0000, 0x8000_0000_0000),
}
_MOST_WITNESSES = 200
_MOST_CHANCE = 0.02
Names = dict[CodeRow, Symbol]


def _instruction(file: SymbolFile, address: int) -> bytes:
    return file.instructions(address, instructions.LONGEST_INSTRUCTION)


def _in_bare_guest(file: SymbolFile, rows: Sequence[CodeRow]) -> Names:
    names = {row: found for row in rows if (found := file.table.function_at(row.address or 0))}
    for row in names if file.text else ():
        if instructions.contradicts(row.reason, _instruction(file, row.address or 0)):
            raise MisfitError(
                f"the guest made a {row.reason} exit at {row.address:#x}, "
                "where the file has no such instruction"
            )
    return names


def _in_process(file: SymbolFile, rows: Sequence[CodeRow], slide: int) -> Names:
    """Other processes use the same addresses, so an exit needs its instruction to get a name."""

    def is_ours(reason: str, address: int) -> bool:
        if file.text:
            return instructions.confirms(reason, _instruction(file, address))
        return instructions.chance(reason) < 1

    return {
        row: found._replace(module=printable(file.path.name))
        for row in rows
        if (found := file.table.function_at(address := (row.address or 0) - slide))
        and is_ours(row.reason, address)
    }


def _load_addresses(file: SymbolFile, rows: Sequence[CodeRow]) -> list[int]:
    """Each at which the file's instructions fit the exits too well for that to be chance."""
    witnesses = [row for row in rows if instructions.chance(row.reason) < 1][:_MOST_WITNESSES]
    chances: defaultdict[int, list[float]] = defaultdict(list)
    for row in witnesses:
        for start, content in file.text.items():
            for at in range(((row.address or 0) - start) % PAGE, len(content), PAGE):
                if instructions.confirms(row.reason, _instruction(file, start + at)):
                    chances[(row.address or 0) - start - at].append(instructions.chance(row.reason))
    pages = sum(map(len, file.text.values())) / PAGE
    tries = pages * len({(row.address or 0) % PAGE for row in witnesses})
    return [base for base, each in chances.items() if tries * math.prod(each) <= _MOST_CHANCE]


def _wherever_loaded(file: SymbolFile, rows: Sequence[CodeRow]) -> Names:
    rows = [row for row in rows if (row.address or 0) in _AREAS[file.placement]]
    found: defaultdict[CodeRow, set[Symbol]] = defaultdict(set)
    for base in _load_addresses(file, rows):
        for row, function in _in_process(file, rows, base).items():
            found[row].add(function)
    return {row: functions.pop() for row, functions in found.items() if len(functions) == 1}


def program_names(file: SymbolFile, rows: Sequence[CodeRow]) -> Names:
    if file.placement is not Placement.FIXED:
        names = _wherever_loaded(file, rows)
    elif any((row.address or 0) >= UPPER_HALF for row in rows):
        names = _in_process(file, [row for row in rows if row.mode is Mode.USER], 0)
    else:
        names = _in_bare_guest(file, rows)
    if not names:
        raise MisfitError("no exit can be shown to come from its code")
    return names
