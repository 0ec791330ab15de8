# SPDX-License-Identifier: GPL-2.0-or-later
"""Find where a kernel's file of symbols lies in a guest, which KASLR has moved it within."""

import re
from collections.abc import Sequence

from kvmeter.attribution import instructions
from kvmeter.attribution.symbol_files import MisfitError, SymbolFile
from kvmeter.attribution.symbols import Symbol
from kvmeter.counters.code import UPPER_HALF, CodeRow

# KASLR moves Linux by a multiple of 2 MiB, within a gibibyte.
_SLIDES = range(-1 << 30, 1 << 30, 2 << 20)
_MOST_WITNESSES = 400
_MSRS = r"native_(read|write)_msr(_safe)?|native_apic_msr_\w+|lapic_next_deadline|\w*x2apic_\w+"
_DEVICES = r"io(read|write)(8|16|32)|vp_notify"
_APIC = r"native_apic_mem_\w+"
# Small functions of Linux that are known to make each kind of exit.
_LANDMARKS = {
    "hlt": r"(pv_)?native_(safe_)?halt|acpi_safe_halt|default_idle",
    "msr_read": _MSRS,
    "msr_write": _MSRS,
    "io": rf"io_serial_(in|out)|pci_conf1_(read|write)|acpi_pm_read|{_DEVICES}",
    "tdp_misconfig": rf"read_hpet|{_APIC}|{_DEVICES}",
    "apic_access": _APIC,
    "cpuid": r"native_cpuid",
    "cr3_write": r"switch_mm_irqs_off",
}
# As it boots, Linux may write other instructions over a NOP or a call of a paravirtual operation.
_PATCHED = (b"\x90", b"\xff\x15")
_MAY_HALT = re.compile(r"halt|hlt|idle|dead|stop|wait|crash|early|hcall|enter")


def is_kernel(file: SymbolFile) -> bool:
    return bool(file.table.address_of("_stext")) or file.table.symbols[-1].address >= UPPER_HALF


def _verdict(file: SymbolFile, reason: str, address: int) -> bool | None:
    """Whether an exit at this address of the file speaks for the file, against it, or neither."""
    function = file.table.function_at(address)
    if not function or function.module:
        return None
    is_landmark = bool(re.fullmatch(_LANDMARKS.get(reason, ""), function.name))
    if not file.text:
        is_odd = reason == "hlt" and not _MAY_HALT.search(function.name)
        return False if is_odd else is_landmark or None
    found = file.instructions(address, instructions.LONGEST_INSTRUCTION)
    if instructions.confirms(reason, found):
        return is_landmark or instructions.chance(reason) < 0.001 or None
    return False if instructions.can_check(reason) and not found.startswith(_PATCHED) else None


def kernel_slide(file: SymbolFile, rows: Sequence[CodeRow], earlier: int | None) -> int:
    """How far the guest's kernel lies above the file's. `earlier` is what other exits showed."""
    text = [s.address for s in file.table.symbols if s.is_code and not s.module] or [0]
    witnesses = [row for row in rows if row.reason in _LANDMARKS][:_MOST_WITNESSES]
    scores, is_contradicted = {}, False
    for slide in _SLIDES:
        verdicts = [
            _verdict(file, row.reason, address)
            for row in witnesses
            if text[0] <= (address := (row.address or 0) - slide) <= text[-1]
        ]
        # Among very many exits, one will hit a landmark by chance.
        is_shown = verdicts.count(True) > len(verdicts) // 50
        if is_shown and False in verdicts:
            is_contradicted = True
        elif is_shown or (slide == earlier and False not in verdicts):
            scores[slide] = verdicts.count(True)
    best = [slide for slide, score in scores.items() if score == max(scores.values())]
    if len(best) == 1:
        return best[0]
    if is_contradicted:
        raise MisfitError("it fits some of the exits but not others, so it is of another build")
    raise MisfitError(
        "wherever KASLR may have put it, no exit shows that it is of the kernel that runs"
    )


def function_in(file: SymbolFile, slide: int, address: int) -> Symbol | None:
    found = file.table.function_at(address - slide)
    # A kernel that has moved has booted again, and so has put its modules elsewhere.
    if not found or (found.module and slide):
        return None
    return found._replace(address=found.address + slide)
