# SPDX-License-Identifier: GPL-2.0-or-later
"""Carry out a run's boots: several at once in labs, and one at a time on hardware."""

import os
import threading
import time
from collections.abc import Callable
from itertools import groupby

from kvmeter.errors import KvmeterError
from kvmeter.experiments.define.definition import Experiment
from kvmeter.experiments.run.placement import HostPlan
from kvmeter.experiments.run.schedule import BootSlots
from kvmeter.hosts.keeper import HostKeeper
from kvmeter.progress import log

Measure = Callable[[BootSlots, HostKeeper], None]
_MOST_LABS = 4
# A lab takes about as long to start as a guest takes to run.
_LEAST_BOOTS_PER_LAB = 2
_PROGRESS_SECONDS = 30


def _share_out(boots: list[BootSlots], measure: Measure, memory_mib: int, hosts: int) -> None:
    """After a failure no more boots start, but those that are under way finish and are kept."""
    # Threads can share a list's iterator.
    waiting, failures = iter(boots), list[Exception]()

    def work() -> None:
        try:
            with HostKeeper(memory_mib) as keeper:
                while not failures and (slots := next(waiting, None)):
                    measure(slots, keeper)
        except Exception as error:
            failures.append(error)

    # Ctrl-C does not wait for these threads. The janitors remove their labs.
    others = [threading.Thread(target=work, daemon=True) for _ in range(hosts - 1)]
    for thread in others:
        thread.start()
    work()
    for thread in others:
        thread.join()
    if failures:
        raise failures[0]


def _time_left(ends: list[float], boots: int) -> str:
    """The first boot in each lab has also waited for the lab, so it says little of the rest."""
    if len(ends) <= _MOST_LABS:
        return ""
    each = (ends[-1] - ends[0]) / (len(ends) - 1)
    return ", about {}:{:02} left".format(*divmod(round(each * (boots - len(ends))), 60))


def run_boots(
    experiment: Experiment, boots: list[BootSlots], hosts: HostPlan, measure: Measure
) -> None:
    """A lab counts instructions, so its neighbours cannot disturb it as they would hardware."""
    reported, ends = time.monotonic(), list[float]()

    def measure_and_report(slots: BootSlots, keeper: HostKeeper) -> None:
        nonlocal reported
        try:
            measure(slots, keeper)
        except KvmeterError as error:
            place = f"{experiment.design.name}, {slots[0].description}"
            raise KvmeterError(f"{place}: {error}", error.evidence) from error
        ends.append(now := time.monotonic())
        if len(ends) < len(boots) and now - reported >= _PROGRESS_SECONDS:
            reported = now
            progress = f"{len(ends)} of {len(boots)} boots done{_time_left(ends, len(boots))}"
            log.info("%s: %s", experiment.design.name, progress)

    for emulated, group in groupby(boots, lambda each: hosts.host_of(each[0]).kind.emulator):
        batch = list(group)
        labs = min(len(os.sched_getaffinity(0)), _MOST_LABS, len(batch) // _LEAST_BOOTS_PER_LAB)
        _share_out(batch, measure_and_report, experiment.memory_mib, labs if emulated else 1)
