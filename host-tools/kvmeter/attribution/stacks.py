# SPDX-License-Identifier: GPL-2.0-or-later
"""Divide each address's exits among the processes and callers that its samples show."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

from kvmeter.attribution.callers import Unwinder
from kvmeter.attribution.kernel_image import KernelImage
from kvmeter.attribution.memory import PAGE
from kvmeter.attribution.naming import Namer
from kvmeter.attribution.orc import ORDINARY_FUNCTION, Orc
from kvmeter.attribution.samples import Sample, Samples
from kvmeter.attribution.symbol_files import Placement, SymbolFile
from kvmeter.attribution.symbols import Symbol
from kvmeter.counters.code import UPPER_HALF, Code, CodeRow, Mode, sum_rows


def _divided(total: int, shares: Sequence[int]) -> list[int]:
    """Whole numbers in proportion to `shares`, which add up to `total`."""
    whole = sum(shares)
    bounds = [(total * part + whole // 2) // whole for part in accumulate(shares, initial=0)]
    return [end - start for start, end in pairwise(bounds)]


def _program_unwinder(row: CodeRow, files: Sequence[SymbolFile]) -> Unwinder | None:
    """From the file that has named the row."""
    for file in files:
        start = file.table.address_of(row.function or "")
        function = file.table.function_at(start) if start is not None else None
        if not function or row.module not in (None, file.path.name):
            continue
        if file.placement is Placement.FIXED:
            return Unwinder(file.table.function_at)
        # A file is loaded at a whole page, so an address in a short function tells where.
        if 0 < function.size <= PAGE:
            return _unwinder_at(file, ((row.address or 0) - function.address) // PAGE * PAGE)
    return None


def _unwinder_at(file: SymbolFile, slide: int) -> Unwinder:
    def function_at(address: int) -> Symbol | None:
        found = file.table.function_at(address - slide)
        return found and found._replace(address=found.address + slide)

    return Unwinder(function_at)


def _split(row: CodeRow, samples: Sequence[Sample], unwinder: Unwinder | None) -> Iterator[CodeRow]:
    @cache
    def origin(sample: Sample) -> CodeRow:
        mode = Mode.USER if sample.is_user else Mode.KERNEL
        if sample.l2:
            return replace(row, mode=mode, l2=True, function=None, module=None)
        callers = unwinder.callers(sample) if unwinder else ()
        return replace(row, mode=mode, process=sample.process, callers=callers or None)

    origins = Counter(map(origin, samples))
    shares = list(origins.values())
    counts = _divided(row.count, shares)
    times = _divided(row.time_ns or 0, counts) if row.count else counts
    for part, count, time in zip(origins, counts, times, strict=True):
        if count:
            yield replace(part, count=count, time_ns=None if row.time_ns is None else time)


def _is_running(image: KernelImage, namer: Namer) -> bool:
    """Whether the namer has found that the image fits the guest, and has not been moved."""
    address = image.symbols.address_of(ORDINARY_FUNCTION) or 0
    return namer.kernel_function(address) == image.symbols.function_at(address)


def with_stacks(
    code: Code,
    samples: Samples,
    namer: Namer,
    files: Sequence[SymbolFile] = (),
    image: KernelImage | None = None,
) -> Code:
    """`namer` has just named `code`. Give `image` if it told KVM where the process names are."""
    is_misled = image and not _is_running(image, namer)
    kernel = namer.kernel or (None if is_misled else image)
    in_kernel = Unwinder(namer.kernel_function, Orc(kernel) if kernel else None)
    rows: list[CodeRow] = []
    used = 0
    tells_l2 = any(row.l2 for row in code.rows)
    for row in code.rows:
        found = samples.places.get((row.reason, row.address)) if row.address is not None else None
        kept = [s for s in found.kept if s.l2 == row.l2 or not tells_l2] if found else []
        if not kept:
            rows.append(row)
            continue
        if is_misled:
            kept = [sample._replace(process=None) for sample in kept]
        is_kernel = kept[0].address >= UPPER_HALF
        rows += _split(row, kept, in_kernel if is_kernel else _program_unwinder(row, files))
        used += len(kept)
    notes = list(code.notes)
    if any(row.process or row.callers for row in rows):
        notes.append(
            f"Each address's exits are divided among processes and callers by {used:,} samples. "
            "A caller with a ? is a guess."
        )
        if samples.has_lost:
            notes.append("Some samples were lost, so the busiest moments weigh too little.")
    return replace(code, rows=sum_rows(rows), notes=tuple(notes))


def unsampled(code: Code, cause: object) -> Code:
    return replace(code, notes=(*code.notes, f"There are no processes or callers: {cause}."))


def without_processes(code: Code, cause: object) -> Code:
    return replace(code, notes=(*code.notes, f"The guest's processes have no names: {cause}."))
