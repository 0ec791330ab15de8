# SPDX-License-Identifier: GPL-2.0-or-later
"""A 64-bit Linux kernel in a guest's memory. All that is read is untrusted, so all is bounded."""

import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

from kvmeter.attribution.kallsyms import decode_kallsyms
from kvmeter.attribution.memory import (
    PAGE,
    PhysicalMemory,
    UnreadableError,
    VmmMemory,
    layouts,
    ram_blocks,
)
from kvmeter.attribution.symbols import Symbol, SymbolTable, elf_symbols

# Where the kernel's image may lie. It starts at Linux's __START_KERNEL_map.
KERNEL_AREA = range(0xFFFFFFFF80000000, 0xFFFFFFFFC0000000)
LONGEST_READ = 32 << 20
_MOST_NOTES = 16
_MOST_MODULES = 1024
_TOO_MANY = "its modules claim more symbols than any real ones have"
_MODULE_BYTES = 1280
_ELF_SYMBOL_BYTES = 24
_PRESENT, _LARGE, _FRAME = 1, 1 << 7, (1 << 52) - PAGE
_ENTRY = re.compile(r"^(SYMBOL|NUMBER|OFFSET|SIZE)\((\S+)\)=(-?[0-9a-f]{1,20})$", re.M)


class LinuxKernel:
    """Each method may raise UnreadableError."""

    def __init__(self, memory: PhysicalMemory, vmcoreinfo: str) -> None:
        self._memory = memory
        # The text in which Linux describes itself, for those who read its crash dumps.
        self.vmcoreinfo = vmcoreinfo
        self._facts = {(kind, name): value for kind, name, value in _ENTRY.findall(vmcoreinfo)}
        self._modules: tuple[list[tuple[str, tuple[int, ...]]], SymbolTable] = [], SymbolTable(())

    def fact(self, kind: str, name: str) -> int:
        """A line of VMCOREINFO, such as SYMBOL(_stext)."""
        try:
            return int(self._facts[kind, name], 16 if kind == "SYMBOL" else 10)
        except (KeyError, ValueError):
            raise UnreadableError(f"its kernel does not tell {kind}({name})") from None

    def _translate(self, address: int) -> tuple[int, int]:
        """The physical address, and how many bytes follow it in its page."""
        table = self.fact("SYMBOL", "init_top_pgt") - KERNEL_AREA.start
        table += self.fact("NUMBER", "phys_base")
        has_five_levels = self._facts.get(("NUMBER", "pgtable_l5_enabled")) == "1"
        for shift in range(48 if has_five_levels else 39, 11, -9):
            place = table + 8 * (address >> shift & 511)
            entry = int.from_bytes(self._memory.read(place, 8), "little")
            if not entry & _PRESENT:
                break
            table, size = entry & _FRAME, 1 << shift
            if size == PAGE or entry & _LARGE:
                return table - table % size + address % size, size - address % size
        raise UnreadableError(f"its kernel has nothing at {address:#x}")

    def read(self, address: int, size: int) -> bytes:
        """From a virtual address of the kernel."""
        if not 0 <= size <= LONGEST_READ:
            raise UnreadableError(f"its kernel claims a table of {size:,} bytes")
        content = bytearray()
        while len(content) < size:
            physical, room = self._translate(address + len(content))
            content += self._memory.read(physical, min(room, size - len(content)))
        return bytes(content)

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def is_whole(self) -> bool:
        """Whether the layout fits both the kernel's image and what it put at the top of memory."""
        with suppress(UnreadableError):
            release = self.vmcoreinfo.partition("\n")[0].removeprefix("OSRELEASE=").encode()
            if release in self.read(self.fact("SYMBOL", "init_uts_ns"), 256):
                roots = self.fact("SYMBOL", "mem_section")
                first = self.word(roots)
                return roots - self._translate(roots)[0] == first - self._translate(first)[0]
        return False

    @cached_property
    def symbols(self) -> SymbolTable:
        """Those of the kernel itself. They include its data if it has CONFIG_KALLSYMS_ALL."""
        tables = [self.fact(*key) for key in self._facts if key[1].startswith("kallsyms_")]
        if ("SYMBOL", "kallsyms_num_syms") not in self._facts:
            raise UnreadableError("its Linux is older than 6.0, or was built without kallsyms")
        count = self.word(self.fact("SYMBOL", "kallsyms_num_syms")) % 2**32
        end = max(max(tables) + 512, self.fact("SYMBOL", "kallsyms_offsets") + 4 * count)
        content = self.read(min(tables), end - min(tables))
        return SymbolTable(decode_kallsyms(self.vmcoreinfo, min(tables), content))

    def module_symbols(self) -> SymbolTable:
        """Those of the modules that are loaded now."""
        if (modules := list(self._module_tables())) != self._modules[0]:
            if sum(places[-1] - places[0] for _, places in modules) > LONGEST_READ:
                raise UnreadableError(_TOO_MANY)
            symbols = (
                Symbol(s.address, s.size, s.name, bool(s.is_code), name)
                for name, (table, strings, end) in modules
                for s in elf_symbols(
                    self.read(table, strings - table), self.read(strings, end - strings)
                )
            )
            self._modules = modules, SymbolTable(_within_reason(symbols))
        return self._modules[1]

    def _module_tables(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each module's name, and where its symbols, their names and their types begin."""
        for name, module in self.modules():
            # Its struct mod_kallsyms has no fixed place, but is known by its shape: the names
            # directly follow the symbols.
            for at in range(72, _MODULE_BYTES - 32, 8):
                table, count, strings, types = struct.unpack_from("<QI4xQQ", module, at)
                if table < table + count * _ELF_SYMBOL_BYTES == strings < types:
                    yield name, (table, strings, types)
                    break

    def modules(self) -> Iterator[tuple[str, bytes]]:
        """Each module's name, and its struct module from the link on."""
        if not (head := self.symbols.address_of("modules")):
            raise UnreadableError("its kernel was built without CONFIG_KALLSYMS_ALL")
        link = head
        for _ in range(_MOST_MODULES):
            if (link := self.word(link)) == head:
                return
            module = self.read(link, _MODULE_BYTES)
            yield module[16:72].partition(b"\0")[0].decode(errors="replace"), module
        raise UnreadableError("its list of modules does not end")


def _within_reason(symbols: Iterable[Symbol]) -> Iterator[Symbol]:
    """Many symbols could share one long name, and take far more memory here than in the guest."""
    room = LONGEST_READ
    for symbol in symbols:
        room -= _ELF_SYMBOL_BYTES + len(symbol.name)
        if room < 0:
            raise UnreadableError(_TOO_MANY)
        yield symbol


def linux_kernels(vmm: VmmMemory) -> Iterator[LinuxKernel]:
    """Besides the kernel that runs, memory may hold that of an earlier boot."""
    blocks = ram_blocks(vmm)
    pages = (page for block in blocks for page in vmm.pages_starting_with(b"OSRELEASE=", block))
    for page in islice(pages, _MOST_NOTES):
        text = vmm.read(page, PAGE).partition(b"\0")[0].decode("ascii", "ignore")
        candidates = (LinuxKernel(memory, text) for memory in layouts(vmm, blocks))
        yield from islice(filter(LinuxKernel.is_whole, candidates), 1)
