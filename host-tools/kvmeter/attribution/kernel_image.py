# SPDX-License-Identifier: GPL-2.0-or-later
"""A vmlinux stands in for the memory of a kernel that has no VMCOREINFO to be found by."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from kvmeter.attribution.memory import UnreadableError
from kvmeter.attribution.symbol_files import SymbolFile
from kvmeter.attribution.symbols import SymbolTable

_VMCOREINFO = "vmcoreinfo_note"


class KernelImage:
    """As much of a LinuxKernel as its constant tables need. It allows for no KASLR."""

    def __init__(self, path: Path, symbols: SymbolTable) -> None:
        from elftools.elf.elffile import ELFFile

        self._path, self.symbols = path, symbols
        with path.open("rb") as file:
            self._segments = [segment.header for segment in ELFFile(file).iter_segments("PT_LOAD")]

    def read(self, address: int, size: int) -> bytes:
        for segment in self._segments:
            if 0 <= (offset := address - segment.p_vaddr) <= segment.p_filesz - size:
                with suppress(OSError), self._path.open("rb") as file:
                    file.seek(segment.p_offset + offset)
                    if len(content := file.read(size)) == size:
                        return content
        raise UnreadableError(f"{self._path} has nothing at {address:#x}")

    def modules(self) -> Iterable[tuple[str, bytes]]:
        return ()


def kernel_image(files: Sequence[SymbolFile]) -> KernelImage | None:
    """From a vmlinux, or from a System.map that lies beside one."""
    for file in files:
        path = file.path.with_name("vmlinux") if file.path.name == "System.map" else file.path
        is_hidden = file.table.address_of("init_task") and not file.table.address_of(_VMCOREINFO)
        if is_hidden and path.is_file():
            from elftools.common.exceptions import ELFError

            with suppress(OSError, ELFError):
                return KernelImage(path, file.table)
    return None
