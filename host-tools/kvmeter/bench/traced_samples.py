# SPDX-License-Identifier: GPL-2.0-or-later
"""Find each case's sample in a lab's trace, and check it against what the guest has timed."""

import re
from collections.abc import Mapping
from itertools import pairwise

from kvmeter.attribution.host_path import FunctionCost, by_function
from kvmeter.attribution.symbols import SymbolTable
from kvmeter.errors import KvmeterError
from kvmeter.hosts.tracing import Step, Stretch

GUEST = "(guest)"
_TRACED = re.compile(r"^INFO: trace (\S+) series=(\d) ([\d ]+)$", re.M)
_RDTSC = bytes.fromhex("0f31")
# The guest lies below this address, and the host's kernel and QEMU lie above it.
_GUEST_END = 1 << 32


def _in_guest(step: Step) -> bool:
    return step.address < _GUEST_END


def _windows(stretch: Stretch) -> list[Stretch]:
    """What ran between each pair of the guest's readings of the TSC."""
    reads = [at for at, step in enumerate(stretch) if step.code == _RDTSC and _in_guest(step)]
    return [stretch[start:end] for start, end in zip(reads[::2], reads[1::2], strict=False)]


def _functions(window: Stretch, ticks: int, kernel: SymbolTable) -> list[FunctionCost] | None:
    """None if the trace and the guest's clock disagree."""
    exits = sum(_in_guest(step) and not _in_guest(after) for step, after in pairwise(window))
    # An emulator's clock may skip the guest's instruction that exits or faults.
    if abs(len(window) - ticks) > exits + 1:
        return None
    host = [step for step in window if not _in_guest(step)]
    return [*by_function(host, kernel), FunctionCost(GUEST, ticks - len(host))]


def functions_of_cases(
    console: str, medians: Mapping[str, int], stretches: list[Stretch], kernel: SymbolTable
) -> dict[str, list[FunctionCost] | None]:
    """For each case that the guest has traced, the functions of the sample nearest its median."""
    traced = _TRACED.findall(console)
    if len(traced) != len(stretches):
        raise KvmeterError(
            f"the guest marked {len(traced)} stretches, but the lab traced {len(stretches)}"
        )
    cases = {}
    for (name, series, numbers), stretch in zip(traced, stretches, strict=True):
        ticks, windows = list(map(int, numbers.split())), _windows(stretch)
        nearest = min((abs(length - medians[name]), at) for at, length in enumerate(ticks))[1]
        # A sample that is timed in two parts has a window for each.
        parts = len(windows) // len(ticks)
        window = windows[nearest * parts + int(series)] if parts > int(series) else []
        cases[name] = _functions(window, ticks[nearest], kernel)
    return cases
