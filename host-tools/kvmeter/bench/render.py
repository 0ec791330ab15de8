# SPDX-License-Identifier: GPL-2.0-or-later
"""The entry benchmarks' results."""

from collections.abc import Iterator, Mapping

from kvmeter.bench.results import EntryCost, EntryCosts
from kvmeter.output.formats import print_json, print_rows
from kvmeter.output.terminal import print_table, print_text

_ABOUT = {
    "instructions": "Unit: instructions. That is path length, not cost: "
    "here a CR3 write is one instruction and a TLB refill is free.",
    "TSC cycles": "Unit: TSC cycles.",
    None: "No cost is shown: this emulator's clock says nothing about a processor.",
}
_COLUMNS = ["case", "samples", "minimum", "median", "p99", "exits"]


def _figures(case: EntryCost) -> list[int | None]:
    return [case.samples, case.minimum, case.median, case.p99, case.exits]


def _operations(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))


def _function_rows(case: EntryCost) -> Iterator[list[str]]:
    for function in case.functions or ():
        yield [function.name, f"{function.instructions:,}", _operations(function.operations)]
    yield ["Total", f"{case.traced_instructions:,}", _operations(case.operations)]


def _print_tables(costs: EntryCosts) -> None:
    print_text(f"Host: {costs.host.description}\n{_ABOUT[costs.unit]}\n")
    print_table(
        _COLUMNS,
        (
            [case.name, *("n/a" if n is None else f"{n:,}" for n in _figures(case))]
            for case in costs.cases.values()
        ),
    )
    print_text("\nEach figure includes the empty window. Exits are those of all the samples.")
    for reason in costs.skipped:
        print_text(f"Skipped: {reason}")
    for case in costs.cases.values():
        # A case that never leaves the guest has only the guest's own row.
        if case.functions and len(case.functions) > 1:
            print_text()
            header = [case.name, "instructions", "costly operations"]
            print_table(header, _function_rows(case), left=(0, 2))


def _print_csv(costs: EntryCosts) -> None:
    cases = costs.cases.values()
    rows = [(case.name, function) for case in cases for function in case.functions or ()]
    if rows:
        kinds = sorted({kind for _, function in rows for kind in function.operations})
        print_rows([["case", "function", "instructions", *kinds]])
        print_rows(
            [case, each.name, each.instructions, *(each.operations.get(kind, 0) for kind in kinds)]
            for case, each in rows
        )
    else:
        print_rows([[*_COLUMNS, "unit"]])
        print_rows([case.name, *_figures(case), costs.unit] for case in cases)


def print_costs(costs: EntryCosts, output: str) -> None:
    if output == "json":
        print_json(costs.to_json())
    elif output == "csv":
        _print_csv(costs)
    else:
        _print_tables(costs)
