# SPDX-License-Identifier: GPL-2.0-or-later
"""The result of the benchmarks, and its JSON.

The keys are the fields of these classes, so those may be added to, with defaults, but not renamed.
"""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from kvmeter.attribution.host_path import Count, FunctionCost
from kvmeter.errors import KvmeterError, LocatedError
from kvmeter.hosts.info import HostInfo
from kvmeter.output.formats import FORMAT, Json
from kvmeter.text import decode, read_regular

# A whole run by function takes a fiftieth of this.
_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class EntryCost:
    name: str
    samples: int
    # In the host's ticks, the empty window included. None where ticks mean nothing.
    minimum: Count | None
    median: Count | None
    p99: Count | None
    # From the first window's start to the last one's end.
    exits: int | None
    # Of one more sample, as near to the median as could be traced. None if the case was not traced.
    functions: list[FunctionCost] | None = None

    @property
    def traced_instructions(self) -> int:
        return sum(function.instructions for function in self.functions or ())

    @property
    def operations(self) -> Counter[str]:
        return sum((Counter(function.operations) for function in self.functions or ()), Counter())


@dataclass(frozen=True)
class EntryCosts:
    host: HostInfo
    unit: str | None
    cases: dict[str, EntryCost]
    skipped: list[str]
    # What was measured, such as the kernel's release. It is only for people to read.
    setup: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> Json:
        return asdict(self) | {"cases": [asdict(case) for case in self.cases.values()]}


@dataclass(frozen=True)
class _Version:
    format: int


@dataclass(frozen=True)
class _Stored:
    host: HostInfo
    unit: str | None
    cases: list[EntryCost]
    skipped: list[str]
    setup: dict[str, str] = field(default_factory=dict)


def read_result(path: Path) -> EntryCosts:
    content = read_regular(path, _MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise LocatedError(path, None, f"a result of bench has at most {_MOST_BYTES >> 20} MiB")
    if not (text := decode(path, content).strip()):
        raise KvmeterError(f"{path} is empty, as kvmeter bench leaves it when it fails")
    try:
        if (version := msgspec.json.decode(text, type=_Version).format) != FORMAT:
            raise KvmeterError(
                f"{path} has format {version}, and this kvmeter reads {FORMAT}: upgrade it"
            )
        stored = msgspec.json.decode(text, type=_Stored)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"this is not what kvmeter bench --format json prints ({error})"
        raise LocatedError(path, None, cause) from None
    cases = {case.name: case for case in stored.cases}
    if len(cases) < len(stored.cases):
        raise LocatedError(path, None, "two of its cases have the same name")
    return EntryCosts(stored.host, stored.unit, cases, stored.skipped, stored.setup)
