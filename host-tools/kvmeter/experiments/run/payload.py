# SPDX-License-Identifier: GPL-2.0-or-later
"""What the measured system runs, and the samples that it prints."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, get_args

import msgspec

from kvmeter.errors import KvmeterError
from kvmeter.experiments.define.workloads import Workload
from kvmeter.experiments.results import INJECTED_RATIO, Sample

_BATCHES = 15
# A workload that starts processes gets fewer batches, since every one sees interrupts anyway.
_LONG_BATCHES = 3
# The injected control's tenth must be a whole number of operations, and a count needs enough of
# them to outweigh the region's edges.
_STEP = 10
# A rival that got less of the CPU than this says too little about the command beside it.
_LEAST_RIVAL_SECONDS = 0.05
_Whole = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Counters = dict[str, int | None]
Mode = Literal["count", "time", "injected"]
MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True)
class Batches:
    """How much of a workload one boot runs."""

    workload: Workload
    batches: int
    reported_batch: int
    real_batch: int


class Printed(msgspec.Struct):
    """One line from the workload program. A guest prints it, so nothing in it is trusted."""

    operations: int
    tsc_hz: Annotated[int, msgspec.Meta(gt=0, le=2**62)]
    batch_ticks: tuple[_Whole, ...]
    one_way: dict[
        Literal["entry", "exit", "empty"], Annotated[float, msgspec.Meta(ge=-1e10, le=1e10)]
    ] = {}
    # A command warms up beside a rival, a process that takes what it can of the same CPU.
    warm_up_ticks: _Whole = 0
    rival_microseconds: _Whole = 0
    # What each run of a command printed, starting with those of the warm-up.
    outputs: tuple[str, ...] = ()


def batches_of(workload: Workload, mode: Mode, emulated: bool) -> Batches:
    batches = _LONG_BATCHES if workload.starts_processes else _BATCHES
    # A count gets the small batch on hardware too, because traps are slow anywhere.
    size = workload.emulated_batch if emulated or mode == "count" else workload.hardware_batch
    rounded = math.ceil(size / _STEP) * _STEP
    if mode == "injected":
        return Batches(workload, batches, rounded, round(rounded * INJECTED_RATIO))
    if mode == "count" and not workload.starts_processes:
        size = rounded
    return Batches(workload, batches, size, size)


def setup_script(workloads: Sequence[Workload]) -> str:
    """The output goes to a file, so that a server which is left running holds no pipe of ours."""
    return "".join(
        f"sh -c {shlex.quote(workload.setup)} </dev/null >>.setup-output 2>&1 || "
        f'{{ set -- $?; tail .setup-output; echo; echo "kvmeter-setup: {index} $1"; exit 1; }}\n'
        for index, workload in enumerate(workloads)
        if workload.setup
    )


def check_setups(output: str, workloads: Sequence[Workload]) -> None:
    for index, workload in enumerate(workloads):
        if failure := re.search(rf"^kvmeter-setup: {index} (\d+)$", output, re.M):
            raise KvmeterError(f"the setup of {workload.name} exited with status {failure[1]}")


def script(
    planned: Sequence[Batches], region_prefix: str | None = None, every_cpu: bool = False
) -> str:
    """A region's name is the prefix and its place in `planned`. Without one, none is marked.

    With `every_cpu`, a user's command does not stay on one CPU.
    """
    lines = []
    for index, each in enumerate(planned):
        words = ["workload", "--batches", str(each.batches)]
        words += ["--region", f"{region_prefix}{index}"] if region_prefix else []
        words += [each.workload.kind, str(each.real_batch)]
        words += ["every_cpu=1"] if every_cpu and each.workload.kind == "command" else []
        lines.append(shlex.join(words + [f"{k}={v}" for k, v in each.workload.arguments]))
    return "\n".join(lines) + "\n"


def parse_samples(output: str, planned: Sequence[Batches]) -> list[Printed]:
    lines = re.findall(r"^kvmeter-sample: (.*)$", output, re.M)
    if len(lines) < len(planned):
        last = output.rstrip().rpartition("\n")[2][:200]
        raise KvmeterError(f"the workload {planned[len(lines)].workload.name} failed: {last}")
    try:
        samples = [msgspec.json.decode(line, type=Printed) for line in lines]
    except msgspec.DecodeError as error:
        raise KvmeterError(f"a workload's sample came out garbled: {error}") from error
    asked = [(each.batches, each.batches * each.real_batch) for each in planned]
    if [(len(sample.batch_ticks), sample.operations) for sample in samples] != asked:
        raise KvmeterError("the workloads reported other operations than they were asked for")
    return samples


def _operations_in(output: str, pattern: re.Pattern[str], name: str) -> int:
    """The last match counts, because earlier ones may be reports of progress."""
    if not (found := pattern.findall(output)):
        last = output.rstrip().rpartition("\n")[2][:200]
        printed = f"its last line was {last!r}" if last else "it printed nothing: try 2>&1"
        raise KvmeterError(f"operations_pattern does not match the output of {name}; {printed}")
    if not re.fullmatch(r"0*[1-9](\d{0,14}|\d{0,2}(,\d{3}){1,4})", found[-1].strip(), re.ASCII):
        raise KvmeterError(
            f"operations_pattern found {found[-1][:40]!r} in the output of {name}: "
            "it must find a count of operations, which is a whole number above 0"
        )
    return int(found[-1].strip().lstrip("0").replace(",", ""))


def _work(planned: Batches, printed: Printed, runs: int) -> list[int]:
    """The operations in the first `runs` runs of the warm-up, and then of each batch."""
    workload, size = planned.workload, planned.real_batch
    if not (pattern := workload.operations_pattern):
        return [runs * workload.operations_per_run] * (planned.batches + 1)
    if len(printed.outputs) != size * (planned.batches + 1):
        raise KvmeterError(f"the output of some runs of {workload.name} was lost")
    counts = [_operations_in(output, pattern, workload.name) for output in printed.outputs]
    return [sum(counts[start : start + runs]) for start in range(0, len(counts), size)]


def _stretch(planned: Batches, printed: Printed) -> float | None:
    if (rival_seconds := printed.rival_microseconds / 1e6) < _LEAST_RIVAL_SECONDS:
        return None
    warm_up, *batches = _work(planned, printed, planned.real_batch)
    alone = warm_up * min(t / work for t, work in zip(printed.batch_ticks, batches, strict=True))
    return round((printed.warm_up_ticks - alone) / printed.tsc_hz / rival_seconds, 3)


def sample_of(planned: Batches, printed: Printed, counters: Counters, timed: bool) -> Sample:
    workload, work = planned.workload, _work(planned, printed, planned.reported_batch)[1:]
    sample = Sample(workload.name, sum(work), counters=counters, stretch=_stretch(planned, printed))
    if not timed:
        return sample
    return replace(
        sample,
        batch_ticks=printed.batch_ticks,
        one_way={str(way): ticks for way, ticks in printed.one_way.items()},
        batch_operations=tuple(work) if workload.operations_pattern else (),
    )
