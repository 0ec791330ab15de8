# SPDX-License-Identifier: GPL-2.0-or-later
"""Judge a candidate's results against a baseline's, as a gate."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from kvmeter.errors import KvmeterError
from kvmeter.experiments.analyse import caveats, metrics
from kvmeter.experiments.analyse.metrics import Cell, by_key, interrupt_noise
from kvmeter.experiments.analyse.phrases import listing, place, settings
from kvmeter.experiments.analyse.summary import Summary, summarize
from kvmeter.experiments.results import Result
from kvmeter.model.gate import Outcome
from kvmeter.model.statistics import ALPHA, Interval, holm, unpaired_difference

DEFAULT_THRESHOLD = 0.02
# A count must also grow by this much an operation, or any growth from 0 would be too much.
COUNT_FLOOR = 0.01
# Calibration moves a TSC's rate by far less.
_SAME_CLOCK = 0.01
_SIDES = ("the baseline", "the candidate")


@dataclass(frozen=True)
class FigureChange:
    # The cell is the candidate's.
    cell: Cell
    metric: str
    before: float
    difference: Interval
    # The growth that the gate lets through.
    allowance: float
    # None unless both sides have several blocks.
    p_value: float | None
    # With one block, whether the shortest batch has changed as the median has.
    confirmed: bool = True

    @property
    def after(self) -> float:
        return self.before + self.difference.value

    @property
    def unit(self) -> str:
        return self.cell.series[self.metric].unit

    @property
    def outcome(self) -> Outcome:
        change = self.difference
        if abs(change.value) <= self.allowance:
            may_exceed = (change.high or 0) > self.allowance
            return Outcome.INCONCLUSIVE if may_exceed else Outcome.UNCHANGED
        if not self.confirmed or (self.p_value or 0) >= ALPHA:
            return Outcome.INCONCLUSIVE
        return Outcome.REGRESSION if change.value > 0 else Outcome.IMPROVEMENT


@dataclass(frozen=True)
class Compared:
    """The comparison of one experiment."""

    name: str
    path_length: bool
    checks: list[FigureChange]
    warnings: list[str]

    def largest_allowed(self, among: Container[str]) -> FigureChange | None:
        """Of these metrics, the change that came nearest to its allowance without passing it."""
        allowed = (c for c in self.checks if c.outcome is Outcome.UNCHANGED and c.metric in among)
        moved = (check for check in allowed if check.difference.value and check.allowance)
        return max(moved, key=lambda c: abs(c.difference.value) / c.allowance, default=None)


@dataclass(frozen=True)
class Comparison:
    threshold: float
    experiments: list[Compared]
    # What should have been compared, and could not be.
    missing: list[str]

    def count(self, outcome: Outcome) -> int:
        return sum(check.outcome is outcome for each in self.experiments for check in each.checks)


def _least_batch_agrees(old: Cell, new: Cell, growth: float, threshold: float) -> bool:
    """An interrupt may move a single median. The shortest batch has had the fewest interrupts."""
    before, after = (cell.value(metrics.MIN_TICKS) or 0 for cell in (old, new))
    return math.copysign(1, growth) * (after - before) > threshold * before


def _check(old: Cell, new: Cell, metric: str, threshold: float) -> FigureChange:
    before, after = old.series[metric], new.series[metric]
    baseline = fmean(before.values)
    allowance = threshold * abs(baseline)
    if metric in metrics.BURDENS:
        allowance = max(allowance, COUNT_FLOOR) + interrupt_noise(before, after)
    if _repeated(old, new, metric):
        difference, p_value = unpaired_difference(before.values, after.values)
        return FigureChange(new, metric, baseline, difference, allowance, p_value)
    growth = fmean(after.values) - baseline
    confirmed = metric != metrics.TICKS or _least_batch_agrees(old, new, growth, threshold)
    return FigureChange(new, metric, baseline, Interval(growth), allowance, None, confirmed)


def _repeated(old: Cell, new: Cell, metric: str) -> bool:
    return min(len(old.by_block(metric)), len(new.by_block(metric))) > 1


def _refuse_unlike(old: Summary, new: Summary) -> None:
    name = old.design.name
    factors = [sorted(factor.name for factor in side.design.factors) for side in (old, new)]
    if factors[0] != factors[1]:
        raise KvmeterError(
            f"{name} varies {listing(factors[0])} in the baseline and {listing(factors[1])} in "
            "the candidate: compare runs of one definition"
        )
    units = [side.unit or "counts alone" for side in (old, new)]
    if old.tsc_hz and new.tsc_hz and not math.isclose(old.tsc_hz, new.tsc_hz, rel_tol=_SAME_CLOCK):
        units = [f"TSC cycles at {rate / 1e9:.2f} GHz" for rate in (old.tsc_hz, new.tsc_hz)]
    # A run that was cut short may just not have reached its first timed boot.
    known = all(side.unit or side.result.complete for side in (old, new))
    if known and units[0] != units[1]:
        raise KvmeterError(
            f"{name} has unlike units, {units[0]} in the baseline and {units[1]} in the "
            "candidate: run both on the same host"
        )


def _warnings(old: Summary, new: Summary) -> Iterator[str]:
    for side, summary in zip(_SIDES, (old, new), strict=True):
        found = caveats.failed_controls(summary) + caveats.doubts(summary) + caveats.skips(summary)
        yield from (f"In {side}: {warning}" for warning in found)
    for part in ("experiment file", "workload files"):
        if old.result.plan.context.get(part) != new.result.plan.context.get(part):
            yield f"The two runs differ in their {part}, so they may not have done the same work."
    for purpose, done in (("count", "counted"), ("time", "timed")):
        before, after = old.host(purpose), new.host(purpose)
        if before and after and before != after:
            yield f"The baseline was {done} {place(before)}, and the candidate {place(after)}."
    if old.result.plan.quick != new.result.plan.quick:
        yield "Only one side is a quick run, so fixed costs may weigh differently on the two."


def _absent_cells(have: Summary, lack: Summary, side: str) -> Iterator[str]:
    absent: dict[str, list[str]] = {}
    present = by_key(lack.cells)
    for key, cell in by_key(have.cells).items():
        if key not in present:
            absent.setdefault(settings(cell.levels), []).append(cell.workload)
    reasons = {settings(each.levels): f" ({each.reason})" for each in lack.result.plan.skipped}
    for levels, workloads in absent.items():
        yield f"{side} lacks {listing(workloads)} at {levels}{reasons.get(levels, '')}"


def _compare(old: Summary, new: Summary, threshold: float) -> tuple[Compared, list[str]]:
    _refuse_unlike(old, new)
    missing = [*_absent_cells(new, old, _SIDES[0]), *_absent_cells(old, new, _SIDES[1])]
    for side, summary in zip(_SIDES, (old, new), strict=True):
        if short := caveats.incompleteness(summary):
            missing.insert(0, f"{side} is incomplete: {short}")
        missing += [f"a run of {w} in {side} does not follow its work" for w in summary.fixed_time]
    checks, earlier = [], by_key(old.cells)
    for key, after in by_key(new.cells).items():
        if not (before := earlier.get(key)):
            continue
        for metric in (*metrics.BURDENS, *metrics.JUDGED):
            has = [bool(cell.by_block(metric)) for cell in (before, after)]
            needs_repeats = metric in metrics.JUDGED and not old.path_length
            if has[0] != has[1]:
                missing.append(f"{_SIDES[has.index(False)]} lacks some figures of {metric}")
            elif has[0] and needs_repeats and not _repeated(before, after, metric):
                missing.append("times from hardware cannot be judged from one block")
            elif has[0]:
                checks.append(_check(before, after, metric, threshold))
    adjusted = holm({i: c.p_value for i, c in enumerate(checks) if c.p_value is not None})
    checks = [replace(check, p_value=adjusted.get(i)) for i, check in enumerate(checks)]
    name = old.design.name
    compared = Compared(name, old.path_length, checks, list(_warnings(old, new)))
    return compared, [f"{name}: {gap}" for gap in dict.fromkeys(missing)]


def _by_name(results: Sequence[Result], side: str) -> dict[str, Result]:
    named: dict[str, Result] = {}
    for result in results:
        name = result.plan.design.name
        if named.setdefault(name, result) is not result:
            raise KvmeterError(f"{side} holds two runs of {name}: give the directory of one")
    return named


def compare(
    baseline: Sequence[Result], candidate: Sequence[Result], threshold: float
) -> Comparison:
    old, new = _by_name(baseline, _SIDES[0]), _by_name(candidate, _SIDES[1])
    if not old.keys() & new.keys():
        raise KvmeterError(
            f"the baseline is a run of {listing(list(old))} and the candidate of "
            f"{listing(list(new))}: compare runs of the same experiment"
        )
    experiments, missing = [], []
    for name in old | new:
        if name in old and name in new:
            compared, gaps = _compare(summarize(old[name]), summarize(new[name]), threshold)
            experiments.append(compared)
            missing += gaps
        else:
            missing.append(f"{name}: {_SIDES[1 if name in old else 0]} has no run of it")
    if not any(each.checks for each in experiments):
        cause = missing[0] if missing else "neither side has a measurement"
        raise KvmeterError(f"nothing can be compared ({cause}): give two whole runs")
    return Comparison(threshold, experiments, missing)
