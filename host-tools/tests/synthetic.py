# SPDX-License-Identifier: GPL-2.0-or-later
"""Results of experiments that never ran, made from costs and counts that a test knows."""

import random
from dataclasses import replace

from kvmeter.counters import names
from kvmeter.experiments import store
from kvmeter.experiments.results import (
    INJECTED_RATIO,
    Boot,
    Design,
    Factor,
    Plan,
    Published,
    Result,
    Sample,
)
from kvmeter.hosts.info import HostInfo, lab_info

INTEL, AMD = lab_info("intel"), lab_info("amd")
METAL, CLOUD = HostInfo("native", False, False), HostInfo("native", False, True)
TSC_HZ = 2_000_000_000
OPERATIONS, BATCHES = 10_000, 5

PTI = Design(
    "pti",
    "What page-table isolation costs",
    (
        Factor("pti", ("off", "on")),
        Factor("pcid", ("on", "off"), needs_hardware=True),
        Factor("invpcid", ("on", "off"), needs_hardware=True),
    ),
    ("getppid", "working-set-16m"),
    tuple(
        dict(zip(("pti", "pcid", "invpcid"), levels.split(), strict=True))
        for levels in ("off on on", "on on on", "off off on", "on off on", "on on off")
    ),
    estimate=True,
    notes=("The kernel keeps its text global without PCID.",),
    published=(Published("PTI in a guest", "+92%", "Xeon E5-2640 v3", "a blog", "pti", "getppid"),),
)
CR3_COST = Design(
    "cr3-cost",
    "What one CR3 write costs",
    (Factor("extra", ("0", "1", "2", "4"), needs_hardware=True),),
    ("getppid",),
    tuple({"extra": level} for level in "0124"),
    slope="extra",
)


def writes(levels):
    return 2 * (levels.get("pti") == "on") + int(levels.get("extra", 0))


def cost(levels, workload):
    """200 ticks a call, 120 a CR3 write that keeps the TLB, and 300 one that flushes it."""
    work = 5000 if workload.startswith("working-set") else 200
    return work + writes(levels) * (300 if levels.get("pcid") == "off" else 120)


def counters(levels, trapped, interrupts=10):
    """A timer interrupt is three exits and, under PTI, two CR3 writes."""
    made = writes(levels) * (OPERATIONS + interrupts) if trapped else 0
    flushing = made * (levels.get("pcid") == "off")
    exits = {"exit_preemption_timer": interrupts, "exit_msr_write": 2 * interrupts}
    exits |= {"exit_cr3_write": made}
    paging = dict.fromkeys((*names.GROUPS["invpcid"], "invlpg_insns"), 0) | {
        "cr3_writes": made,
        "cr3_writes_flush": flushing,
        "cr3_writes_noflush": made - flushing,
    }
    totals = {"exits": sum(exits.values()), "induced_exits_cr3_write": made}
    return exits | totals | (paging if trapped else dict.fromkeys(paging))


def make_result(
    design=PTI,
    *,
    timed_on=METAL,
    counted_on=INTEL,
    blocks=10,
    noise=0.0,
    drift=0.0,
    seed=1,
    cost=cost,
    counters=counters,
    controls=(("same", 1), ("injected", INJECTED_RATIO)),
    one_way=lambda levels, workload: {},
):
    """`noise` and `drift` are the sigmas of log-normal factors on each boot and each block."""
    rng, boots = random.Random(seed), []

    def boot(purpose, block, levels, control, host, samples):
        unit = host.tick_unit if purpose == "time" else None
        rate = TSC_HZ if unit == "TSC cycles" else None
        facts = {"cmdline": "quiet"}
        boots.append(
            Boot(len(boots), purpose, block, levels, control, host, unit, rate, (*samples,), facts)
        )

    def timed(levels, workload, scale):
        ticks = cost(levels, workload) * scale * rng.lognormvariate(0, noise)
        batch = round(ticks * OPERATIONS / BATCHES)
        # One batch is disturbed, which moves the mean by a fifth and the median not at all.
        batches = (*[batch] * (BATCHES - 1), 2 * batch)
        counted = counters(levels, False)
        return Sample(workload, OPERATIONS, batches, counted, one_way(levels, workload))

    for levels in design.configurations if counted_on else ():
        samples = (Sample(w, OPERATIONS, (), counters(levels, True)) for w in design.workloads)
        boot("count", None, levels, None, counted_on, samples)
    runs = [(levels, None, 1) for levels in design.configurations]
    runs += [(design.configurations[0], *control) for control in controls if blocks > 1]
    for block in range(blocks if timed_on else 0):
        speed = rng.lognormvariate(0, drift)
        for levels, control, scale in runs:
            samples = (timed(levels, workload, speed * scale) for workload in design.workloads)
            boot("time", block, levels, control, timed_on, samples)
    plan = Plan(design, blocks == 1, blocks, seed, len(boots), "2026-01-01T00:00:00Z")
    return Result(replace(plan, context={"Linux": "6.12"}), tuple(boots))


def save(result, directory):
    store.write_plan(directory, result.plan)
    for boot in result.boots:
        store.write_boot(directory, boot)
    return directory


def with_samples(result, change):
    boots = (replace(boot, samples=tuple(map(change, boot.samples))) for boot in result.boots)
    return replace(result, boots=tuple(boots))
