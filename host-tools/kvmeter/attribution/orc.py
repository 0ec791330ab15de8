# SPDX-License-Identifier: GPL-2.0-or-later
"""Linux's ORC tables, which tell for each instruction where its function's frame ends.

Documentation/arch/x86/orc-unwinder.rst and asm/orc_types.h describe them.
"""

import struct
from bisect import bisect_right
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from kvmeter.attribution.kernel_image import KernelImage
from kvmeter.attribution.linux import LinuxKernel
from kvmeter.attribution.memory import UnreadableError
from kvmeter.attribution.symbols import Symbol

_ENTRY = struct.Struct("<hhH")
_ADDRESS = struct.Struct("<i")
# The start of a module's struct mod_arch_specific.
_MODULE_TABLES = struct.Struct("<I4xQQ")
_MOST_ENTRIES = 1 << 24
_REGISTER_MASK, _UNDEFINED, _FRAME_POINTER = 15, 0, 4
# Any function that is called in the ordinary way will do.
ORDINARY_FUNCTION = "vfs_read"


class Frame(NamedTuple):
    """The return address is the frame's last word."""

    # The frame ends this far above the stack pointer, or else above the frame pointer.
    end: int
    is_from_frame_pointer: bool
    # Where the caller's frame pointer is saved, from the frame's end. None if it is unchanged.
    saved_frame_pointer: int | None


class _Table(NamedTuple):
    addresses: int
    entries: int
    length: int


class Orc:
    """Only the entries that a search passes are read."""

    def __init__(self, kernel: LinuxKernel | KernelImage) -> None:
        self._kernel = kernel
        self._address_at = cache(self._read_address)

    def _read_address(self, place: int) -> int:
        return place + int(_ADDRESS.unpack(self._kernel.read(place, _ADDRESS.size))[0])

    @cached_property
    def _tables(self) -> dict[str | None, _Table]:
        """By module. The kernel's own is under None."""
        names = ("__start_orc_unwind_ip", "__stop_orc_unwind_ip", "__start_orc_unwind")
        start, stop, entries = map(self._kernel.symbols.address_of, names)
        if not (start and stop and entries):
            return {}
        tables: dict[str | None, _Table] = {None: _Table(start, entries, (stop - start) // 4)}
        with suppress(UnreadableError):
            for name, module in self._kernel.modules():
                # The field has no fixed place, but its addresses directly follow its entries.
                for at in range(0, len(module) - _MODULE_TABLES.size, 8):
                    length, start, entries = _MODULE_TABLES.unpack_from(module, at)
                    if length and 0 <= start - entries - length * _ENTRY.size < _ADDRESS.size:
                        tables[name] = _Table(start, entries, length)
        return tables

    def _entry(self, address: int, module: str | None) -> tuple[int, ...]:
        if (table := self._tables.get(module)) and 0 < table.length <= _MOST_ENTRIES:
            places = range(table.addresses, table.addresses + 4 * table.length, 4)
            if after := bisect_right(places, address, key=self._address_at):
                place = table.entries + (after - 1) * _ENTRY.size
                return _ENTRY.unpack(self._kernel.read(place, _ENTRY.size))
        raise UnreadableError(f"its kernel has no ORC entry for {address:#x}")

    @cached_property
    def _ordinary_flags(self) -> int:
        """How this version numbers the stack pointer and a call, which has changed twice."""
        end, _, flags = self._entry(self._kernel.symbols.address_of(ORDINARY_FUNCTION) or 0, None)
        if end != 8:
            raise UnreadableError("its kernel's ORC tables have a form that is not known")
        return flags

    def frame_at(self, address: int, function: Symbol) -> Frame | None:
        """None where the calls end, as at an entry to the kernel. May raise UnreadableError."""
        end, saved, flags = self._entry(address, function.module)
        base, saved_base = flags & _REGISTER_MASK, flags >> 4 & _REGISTER_MASK
        is_call = flags >> 8 == self._ordinary_flags >> 8
        if not is_call or base not in (self._ordinary_flags & _REGISTER_MASK, _FRAME_POINTER):
            return None
        if saved_base == _FRAME_POINTER:
            saved -= end
        return Frame(end, base == _FRAME_POINTER, None if saved_base == _UNDEFINED else saved)
