# SPDX-License-Identifier: GPL-2.0-or-later
"""The gate trips on what a change to KVM can do, and not on what a timer can."""

import json
from dataclasses import replace

import pytest
from kvmeter.errors import KvmeterError
from kvmeter.experiments.analyse.comparison import compare
from kvmeter.model.gate import Outcome
from support import assert_refused, kvmeter
from synthetic import (
    AMD,
    CR3_COST,
    INTEL,
    OPERATIONS,
    PTI,
    cost,
    counters,
    make_result,
    save,
    with_samples,
)


def quick_lab(**options):
    return make_result(timed_on=INTEL, blocks=1, **options)


def scaled(factor):
    return lambda levels, workload: cost(levels, workload) * factor


def found(baseline, candidate, outcome=Outcome.REGRESSION, threshold=0.02):
    (experiment,) = compare([baseline], [candidate], threshold).experiments
    return {check.metric for check in experiment.checks if check.outcome is outcome}


@pytest.mark.parametrize(
    ("factor", "threshold", "expected"),
    [(1, 0, set()), (1.01, 0.02, set()), (1.03, 0.02, {"ticks_per_op"}), (1.03, 0.05, set())],
)
def test_quick_lab_runs_are_held_to_the_threshold(factor, threshold, expected):
    assert found(quick_lab(), quick_lab(cost=scaled(factor)), threshold=threshold) == expected


def test_a_shorter_path_is_an_improvement():
    candidate = quick_lab(cost=scaled(0.9))
    assert found(quick_lab(), candidate) == set()
    assert found(quick_lab(), candidate, Outcome.IMPROVEMENT) == {"ticks_per_op"}


@pytest.mark.parametrize(
    ("counter", "metric"), [("exits", "exits_per_op"), ("cr3_writes", "cr3_writes_per_op")]
)
def test_one_more_event_in_ten_operations_is_a_regression(counter, metric):
    def more(levels, trapped):
        plain = counters(levels, trapped)
        return plain | ({counter: plain[counter] + OPERATIONS // 10} if trapped else {})

    only_counts = {"timed_on": None, "counted_on": AMD}
    assert found(make_result(**only_counts), make_result(**only_counts, counters=more)) == {metric}


def test_timer_interrupts_do_not_trip_the_gate():
    def interrupted(sample):
        batches = sample.batch_ticks
        return replace(sample, batch_ticks=(*batches[:1], *(n * 11 // 10 for n in batches[1:])))

    busy = quick_lab(counters=lambda levels, trapped: counters(levels, trapped, interrupts=900))
    assert found(quick_lab(), with_samples(busy, interrupted)) == set()


def test_hardware_noise_is_no_regression_but_a_slowdown_is():
    baseline = make_result(CR3_COST, noise=0.03)
    again = [make_result(CR3_COST, noise=0.03, seed=seed) for seed in range(2, 42)]
    assert sum(bool(found(baseline, each)) for each in again) <= 2
    slower = make_result(CR3_COST, noise=0.03, seed=2, cost=scaled(1.1))
    assert found(baseline, slower) == {"ticks_per_op"}


def test_one_block_on_hardware_judges_no_times():
    comparison = compare([make_result(blocks=1)], [make_result(blocks=1, cost=scaled(2))], 0.02)
    assert comparison.count(Outcome.REGRESSION) == 0
    assert comparison.missing == ["pti: times from hardware cannot be judged from one block"]


def faster_clock(result):
    return replace(result, boots=tuple(replace(b, tsc_hz=3 * 10**9) for b in result.boots))


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        (quick_lab(), "TSC cycles in the baseline and instructions in the candidate"),
        (make_result(timed_on=None), "counts alone"),
        (faster_clock(make_result()), "at 3.00 GHz"),
        (make_result(CR3_COST), "of pti and the candidate of cr3-cost"),
        (make_result(replace(CR3_COST, name="pti")), "one definition"),
        (replace(make_result(), boots=()), "nothing can be compared"),
    ],
)
def test_unlike_runs_are_refused(candidate, cause):
    with pytest.raises(KvmeterError, match=cause):
        compare([make_result()], [candidate], 0.02)


@pytest.mark.parametrize(
    ("candidates", "gap"),
    [
        ([quick_lab(design=replace(PTI, workloads=("getppid",)))], "lacks working-set-16m"),
        ([quick_lab(counted_on=None)], "the candidate lacks some figures of cr3_writes_per_op"),
        ([quick_lab(), quick_lab(design=CR3_COST)], "cr3-cost: the baseline has no run"),
    ],
)
def test_what_one_side_lacks_is_named(candidates, gap):
    assert any(gap in each for each in compare([quick_lab()], candidates, 0.02).missing)


def test_exit_statuses(tmp_path):
    whole = quick_lab()
    baseline = save(whole, tmp_path / "baseline")
    longer = save(quick_lab(cost=scaled(1.05)), tmp_path / "longer")
    partial = save(replace(whole, boots=whole.boots[:-1]), tmp_path / "partial")

    tripped = kvmeter("compare", baseline, longer)
    assert tripped.returncode == 1
    assert "10 regressions at a threshold of 2%" in tripped.stdout
    relaxed = kvmeter("compare", baseline, longer, "--threshold", "6%", "--format", "json")
    assert (relaxed.returncode, json.loads(relaxed.stdout)["outcomes"]["regression"]) == (0, 0)
    stopped = kvmeter("compare", baseline, partial)
    assert stopped.returncode == 2
    assert "9 of 10 boots" in stopped.stderr
    allowed = kvmeter("compare", baseline, partial, "--allow-missing")
    assert allowed.returncode == 0
    assert "9 of 10 boots" in allowed.stdout
    assert_refused(kvmeter("compare", baseline, tmp_path / "absent"), "absent does not exist")
    assert_refused(kvmeter("compare", baseline, longer, "--threshold", "nan"), "'nan'")
