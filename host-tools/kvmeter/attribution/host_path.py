# SPDX-License-Identifier: GPL-2.0-or-later
"""Divide the instructions that a lab has traced among the functions of its kernel."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from iced_x86 import Code, Decoder, FlowControl, Mnemonic, OpKind

from kvmeter.attribution.memory import PAGE
from kvmeter.attribution.symbol_files import listed_symbols
from kvmeter.attribution.symbols import SymbolTable
from kvmeter.hosts.tracing import Step

USER_SPACE, UNKNOWN = "(user space)", "(unknown)"
# The limits hold for a count that is read from a file.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_KERNEL_START = 1 << 63
# What a compiler adds to the name of a function's copy or part changes from build to build.
_COPY_SUFFIX = re.compile(r"\.(isra|constprop|part|cold|lto_priv|llvm)\b.*")
_COSTLY = {
    getattr(Mnemonic, name.upper()): name
    for name in (
        *("vmread", "vmwrite", "vmptrld", "invept", "invvpid", "vmload", "vmsave"),
        *("rdmsr", "wrmsr", "cpuid", "xsetbv", "ltr", "verw"),
    )
}


@dataclass(frozen=True)
class FunctionCost:
    name: str
    instructions: Count
    # How many of those cost far more than one instruction on a processor, by their kind.
    operations: dict[str, Count] = field(default_factory=dict)
    # None outside the kernel's modules.
    module: str | None = None


@functools.cache
def costly_operation(code: bytes) -> str | None:
    instruction = Decoder(64, code).decode()
    if instruction.code == Code.MOV_CR_R64 or instruction.mnemonic == Mnemonic.CLTS:
        return "cr_write"
    # An exchange with memory locks without a prefix.
    swaps_memory = instruction.mnemonic == Mnemonic.XCHG and instruction.op0_kind == OpKind.MEMORY
    if instruction.has_lock_prefix or swaps_memory:
        return "locked"
    if instruction.flow_control in (FlowControl.INDIRECT_BRANCH, FlowControl.INDIRECT_CALL):
        return "indirect_branch"
    return _COSTLY.get(instruction.mnemonic)


def kernel_symbols(kallsyms: str) -> SymbolTable:
    symbols = sorted(listed_symbols("the lab's /proc/kallsyms", kallsyms))
    # The list does not say where a module's last function ends.
    last = {symbol.module: symbol for symbol in symbols if symbol.module}
    return SymbolTable([*symbols, *(symbol._replace(size=PAGE) for symbol in last.values())])


def _function(address: int, kernel: SymbolTable) -> tuple[str, str | None]:
    if address < _KERNEL_START:
        return USER_SPACE, None
    if symbol := kernel.function_at(address):
        return _COPY_SUFFIX.sub("", symbol.name), symbol.module
    return UNKNOWN, None


def by_function(steps: Iterable[Step], kernel: SymbolTable) -> list[FunctionCost]:
    """The longest comes first. A function has what was inlined into it, but not what it calls."""
    instructions: Counter[str] = Counter()
    operations: dict[str, Counter[str]] = defaultdict(Counter)
    modules: dict[str, str | None] = {}
    for step, times in Counter(steps).items():
        name, module = _function(step.address, kernel)
        modules[name] = module
        instructions[name] += times
        if operation := costly_operation(step.code):
            operations[name][operation] += times
    return [
        FunctionCost(name, count, dict(sorted(operations[name].items())), modules[name])
        for name, count in instructions.most_common()
    ]
