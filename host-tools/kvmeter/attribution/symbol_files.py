# SPDX-License-Identifier: GPL-2.0-or-later
"""Read the symbols of an ELF file, a System.map, or a copy of /proc/kallsyms."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from kvmeter.attribution.symbols import LONGEST_NAME, Symbol, SymbolTable, elf_symbols
from kvmeter.errors import KvmeterError, LocatedError
from kvmeter.text import decode, read_regular

# Of a list, and of each section that is read from an ELF file.
LARGEST_BYTES = 256 << 20
_LINE = re.compile(r"([0-9a-fA-F]{8,16})(?: [0-9a-f]{8,16})?\s+(\S)\s+(.+?)(?:\s\[(\S+)\])?")
# nm lists what a program takes from its libraries without an address.
_IMPORT = re.compile(r"[Uwv] \S+")
_EXECUTABLE = 4


class MisfitError(KvmeterError):
    """A file is not of the code that runs. The message is a clause that says how we know."""


class Placement(Enum):
    FIXED = auto()
    # The loader chooses where these two go.
    MOVABLE_PROGRAM = auto()
    LIBRARY = auto()
    # Each section of a kernel module gets a place of its own.
    BY_SECTION = auto()


@dataclass(frozen=True)
class SymbolFile:
    path: Path
    table: SymbolTable
    placement: Placement = Placement.FIXED
    # The instructions of each section, by its address. A list of symbols has none.
    text: Mapping[int, bytes] = field(default_factory=dict)

    def instructions(self, address: int, size: int) -> bytes:
        for start, content in self.text.items():
            if 0 <= address - start < len(content):
                return content[address - start : address - start + size]
        return b""


def read_symbols(path: Path, sections: Mapping[str, int] | None = None) -> SymbolFile:
    """For a kernel module, give the address of each section by its name, as /sys/module has it."""
    start = read_regular(path, 0x206, "the file of symbols")
    if start.startswith(b"\x7fELF"):
        return _read_elf(path, sections or {})
    if start.endswith(b"HdrS"):
        raise LocatedError(path, None, "a bzImage has no symbols: give its vmlinux or System.map")
    _check_size(path, path.stat().st_size)
    symbols = list(listed_symbols(path, decode(path, read_regular(path, LARGEST_BYTES))))
    if not any(symbol.is_code for symbol in symbols):
        raise LocatedError(path, None, "it lists no function")
    if not any(symbol.address for symbol in symbols):
        raise LocatedError(path, None, "all its addresses are 0: copy /proc/kallsyms as root")
    return SymbolFile(path, SymbolTable(symbols))


def _check_size(path: Path, size: int) -> None:
    if size > LARGEST_BYTES:
        raise LocatedError(path, None, f"it has more than {LARGEST_BYTES >> 20} MiB to read")


def listed_symbols(source: object, text: str) -> Iterator[Symbol]:
    """The lines of nm, which are also those of System.map and /proc/kallsyms."""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if match := _LINE.fullmatch(line[: 2 * LONGEST_NAME]):
            address, kind, name, module = match.groups()
            if kind not in "aA":
                yield Symbol(int(address, 16), 0, name.strip(), kind in "tTwWi", module)
        elif line and not _IMPORT.fullmatch(line):
            cause = "expected an ELF file, or an address, a type and a name as in System.map"
            raise LocatedError(source, number, cause)


def _read_elf(path: Path, places: Mapping[str, int]) -> SymbolFile:
    # Imported late, so that a command which reads no ELF file starts quickly.
    from elftools.elf.elffile import ELFFile

    try:
        with path.open("rb") as file:
            return _elf_file(path, ELFFile(file), places)
    except KvmeterError:
        raise
    except Exception as error:  # pyelftools raises nearly any kind on a damaged file.
        raise LocatedError(path, None, f"it is a damaged ELF file ({error})") from None


def _elf_file(path: Path, elf: Any, places: Mapping[str, int]) -> SymbolFile:
    def content(section: Any) -> bytes:
        _check_size(path, section.data_size)
        return bytes(section.data())

    if elf["e_machine"] not in ("EM_X86_64", "EM_386"):
        raise LocatedError(path, None, "it is not for x86")
    sections = list(elf.iter_sections())
    is_module = elf["e_type"] == "ET_REL"
    bases = [places.get(section.name) if is_module else 0 for section in sections]
    is_text = [bool(section["sh_flags"] & _EXECUTABLE) for section in sections]
    symbols = [
        Symbol(base + s.address, s.size, s.name, is_text[s.section] and s.is_code is not False)
        for table in sections
        if table["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM")
        for s in elf_symbols(content(table), content(sections[table["sh_link"]]), elf.elfclass)
        if s.section < len(sections) and (base := bases[s.section]) is not None
    ]
    if not is_module and not any(symbol.is_code for symbol in symbols):
        raise LocatedError(path, None, "it has no symbols: give a copy that was not stripped")
    text = {}
    for section, base, has_code in zip(sections, bases, is_text, strict=True):
        if has_code and base is not None:
            start = base + section["sh_addr"]
            # This ends a last function that has no size.
            symbols.append(Symbol(start + section["sh_size"], 0, "", is_code=False))
            if section["sh_type"] == "SHT_PROGBITS":
                text[start] = content(section)
    placement = Placement.BY_SECTION if is_module else Placement.FIXED
    if elf["e_type"] == "ET_DYN":
        has_loader = any(section.name == ".interp" for section in sections)
        is_program = has_loader and ".so" not in path.suffixes
        placement = Placement.MOVABLE_PROGRAM if is_program else Placement.LIBRARY
    return SymbolFile(path, SymbolTable(symbols), placement, text)
