# SPDX-License-Identifier: GPL-2.0-or-later
"""Give the rows of exits the names of their functions. A wrong name is worse than none."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvmeter.attribution import instructions
from kvmeter.attribution.kallsyms import require_drgn
from kvmeter.attribution.kernel_fit import function_in, is_kernel, kernel_slide
from kvmeter.attribution.linux import KERNEL_AREA, LinuxKernel, linux_kernels
from kvmeter.attribution.memory import UnreadableError, VmmMemory
from kvmeter.attribution.program_fit import Names, program_names
from kvmeter.attribution.symbol_files import MisfitError, SymbolFile
from kvmeter.attribution.symbols import Symbol, SymbolTable
from kvmeter.counters.code import UPPER_HALF, Code, CodeRow
from kvmeter.hosts.base import Deadline
from kvmeter.output.terminal import printable

_WITNESSES = 32
# A search of memory is slow, but a guest that was still booting deserves another.
_RETRY_SECONDS = 60
_NO_LINUX = "its memory shows no 64-bit Linux; it may be another system, or be encrypted"
_UNASKED = "For the names of functions, add --guest-memory or --symbols FILE."


def _agrees(kernel: LinuxKernel, row: CodeRow) -> bool:
    with suppress(UnreadableError):
        found = kernel.read(row.address or 0, instructions.LONGEST_INSTRUCTION)
        return not instructions.contradicts(row.reason, found)
    return False


def _is_running(kernel: LinuxKernel, rows: Sequence[CodeRow]) -> bool:
    """Code that only ran at boot has been freed since, so not every exit need agree."""
    # KASLR moves a kernel further than its modules, so its own code tells one boot from another.
    rows = [row for row in rows if (row.address or 0) in KERNEL_AREA] or rows
    witnesses = [row for row in rows if instructions.can_check(row.reason)] or rows
    return any(_agrees(kernel, row) for row in witnesses[:_WITNESSES])


class Namer:
    """Names one guest's exits, again and again. It reads `memory` only if that is given.

    `own_files` are those that we found by ourselves, so it is no error if they do not fit.
    """

    def __init__(
        self,
        files: Sequence[SymbolFile] = (),
        memory: VmmMemory | None = None,
        own_files: Sequence[SymbolFile] = (),
    ) -> None:
        self._files, self._own_files, self._memory = files, own_files, memory
        # These three are as the last call of named() left them.
        self.kernel: LinuxKernel | None = None
        self._modules = SymbolTable(())
        self._slides: dict[Path, tuple[SymbolFile, int]] = {}
        self._failure: tuple[str, Deadline] | None = None

    def kernel_function(self, address: int) -> Symbol | None:
        """Call named() first."""
        found = [function_in(*placed, address) for placed in self._slides.values()]
        if self.kernel:
            found[:0] = self.kernel.symbols.function_at(address), self._modules.function_at(address)
        return next(filter(None, found), None)

    def _find_kernel(self, memory: VmmMemory, rows: Sequence[CodeRow]) -> LinuxKernel:
        if self.kernel and _is_running(self.kernel, rows):
            return self.kernel
        self.kernel = None
        if self._failure and not self._failure[1].passed:
            raise UnreadableError(self._failure[0])
        try:
            require_drgn()
            for kernel in linux_kernels(memory):
                if _is_running(kernel, rows) and kernel.symbols:
                    return kernel
            raise UnreadableError(_NO_LINUX)
        except UnreadableError as error:
            self._failure = str(error), Deadline(_RETRY_SECONDS)
            raise

    def _from_memory(self, memory: VmmMemory, rows: Sequence[CodeRow], notes: list[str]) -> Names:
        if not rows:
            raise UnreadableError("no exit came from a 64-bit kernel")
        self.kernel = kernel = self._find_kernel(memory, rows)
        try:
            self._modules = kernel.module_symbols()
        except UnreadableError as error:
            self._modules = SymbolTable(())
            notes.append(f"The guest's modules have no names, because {error}.")
        names = {}
        for row in rows:
            found = kernel.symbols.function_at(row.address or 0)
            # Another module may have been at this address when the exit was made.
            if not found and (in_module := self._modules.function_at(row.address or 0)):
                is_doubted = instructions.can_check(row.reason) and not _agrees(kernel, row)
                found = None if is_doubted else in_module
            if found:
                names[row] = found
        return names

    def _from_file(self, file: SymbolFile, rows: Sequence[CodeRow], known: Names) -> Names:
        if not is_kernel(file):
            return program_names(file, rows)
        _, earlier = self._slides.pop(file.path, (None, None))
        slide = kernel_slide(file, rows, earlier)
        names = {row: f for row in rows if (f := function_in(file, slide, row.address or 0))}
        if any(known[row].address != names[row].address for row in known.keys() & names):
            raise MisfitError("the symbols in the guest's own memory differ from it")
        self._slides[file.path] = file, slide
        return names

    def named(self, code: Code) -> Code:
        rows = [row for row in code.rows if row.address is not None and not row.l2]
        in_kernel = [row for row in rows if (row.address or 0) >= UPPER_HALF]
        notes, refused = list(code.notes), []
        known: Names = {}
        unreadable = None
        try:
            known = self._from_memory(self._memory, in_kernel, notes) if self._memory else {}
        except UnreadableError as error:
            unreadable = f"The guest gives no names of its own, because {error}."
        offers: defaultdict[CodeRow, dict[str, Symbol]] = defaultdict(dict)
        for file in (*self._files, *(() if known else self._own_files)) if rows else ():
            try:
                for row, function in self._from_file(file, rows, known).items():
                    offers[row].setdefault(function.name, function)
            except MisfitError as error:
                if any(file is given for given in self._files):
                    refused.append(printable(f"{file.path} does not fit the guest: {error}"))
        # Where two files disagree, neither is believed.
        names = {row: o.popitem()[1] for row, o in offers.items() if len(o) == 1} | known
        if unreadable and not any(row in names for row in in_kernel or rows):
            notes.append(unreadable)
        if not self._memory and not self._files:
            notes.append(_UNASKED)
        return replace(
            code,
            rows=tuple(
                replace(row, function=f.name, module=f.module) if (f := names.get(row)) else row
                for row in code.rows
            ),
            notes=tuple(notes),
            refused=tuple(refused),
        )
