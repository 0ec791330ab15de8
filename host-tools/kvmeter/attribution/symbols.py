# SPDX-License-Identifier: GPL-2.0-or-later
"""A table of symbols, which tells the function that an address is in."""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

# Linux's own limit, KSYM_NAME_LEN.
LONGEST_NAME = 512
# Linux's linker script marks the ends of its sections with symbols that look like functions.
_BOUNDARY = re.compile(r"_[se]?(init)?text|__\w*(text|thunk|init)_(start|end|begin)")
_UNDEFINED, _ABSOLUTE = 0, 0xFFF1
_NO_TYPE, _OBJECT, _FUNCTION, _INDIRECT_FUNCTION = 0, 1, 2, 10


class Symbol(NamedTuple):
    address: int
    # With a size of 0, it reaches to the next symbol.
    size: int
    name: str
    is_code: bool = True
    module: str | None = None


class SymbolTable:
    def __init__(self, symbols: Iterable[Symbol]) -> None:
        # Of the names for one address, the best comes last.
        self.symbols = sorted(symbols, key=_rank)
        self._addresses = [symbol.address for symbol in self.symbols]

    def function_at(self, address: int) -> Symbol | None:
        """None for an address in data, in a gap between functions, or outside the table."""
        after = bisect_right(self._addresses, address)
        if not after or not _is_function(symbol := self.symbols[after - 1]):
            return None
        if symbol.size:
            return symbol if address < symbol.address + symbol.size else None
        is_closed = after < len(self.symbols) and self.symbols[after].module == symbol.module
        return symbol if is_closed else None

    def address_of(self, name: str) -> int | None:
        return self._by_name.get(name)

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {symbol.name: symbol.address for symbol in self.symbols}


def _is_function(symbol: Symbol) -> bool:
    return symbol.is_code and not _BOUNDARY.fullmatch(symbol.name)


def _rank(symbol: Symbol) -> tuple[int, bool, bool, int]:
    return symbol.address, _is_function(symbol), bool(symbol.size), -len(symbol.name)


class ElfSymbol(NamedTuple):
    address: int
    size: int
    name: str
    section: int
    # None for a label in assembly code, which is code if its section is.
    is_code: bool | None


def elf_symbols(table: bytes, strings: bytes, bits: int = 64) -> Iterator[ElfSymbol]:
    """Those that name a place. pyelftools would take ten seconds for a kernel's."""
    layout = struct.Struct("<IBxHQQ" if bits == 64 else "<IIIBxH")
    for fields in layout.iter_unpack(table[: len(table) - len(table) % layout.size]):
        if bits == 64:
            name_at, info, section, address, size = fields
        else:
            name_at, address, size, info, section = fields
        kind = info & 0xF
        if section in (_UNDEFINED, _ABSOLUTE):
            continue
        name = strings[name_at : name_at + LONGEST_NAME].partition(b"\0")[0]
        if name and kind in (_NO_TYPE, _OBJECT, _FUNCTION, _INDIRECT_FUNCTION):
            is_code = None if kind == _NO_TYPE else kind != _OBJECT
            yield ElfSymbol(address, size, name.decode(errors="replace"), section, is_code)
