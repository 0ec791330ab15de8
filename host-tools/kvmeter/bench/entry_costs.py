# SPDX-License-Identifier: GPL-2.0-or-later
"""Run the entry benchmarks, and join the guest's times to KVM's exits and the lab's trace."""

import re
from dataclasses import replace

from kvmeter.attribution.host_path import kernel_symbols
from kvmeter.bench.results import EntryCost, EntryCosts
from kvmeter.bench.traced_samples import functions_of_cases
from kvmeter.build.stack import Stack
from kvmeter.counters.counting import CountedRun, count
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Host
from kvmeter.hosts.choose import HostChoice, open_host
from kvmeter.hosts.lab import Lab
from kvmeter.progress import log
from kvmeter.vm.checks import texts_of
from kvmeter.vm.image import own_guest
from kvmeter.vm.spec import SKIP_TRACE_NAMES, GuestSpec

GROUPS = ("syscalls", "faults", "paging", "pti", "exits", "ipi", "nested")
MAX_SAMPLES = 10_000
_TIME = re.compile(r"^INFO: time (\S+) (\S+) samples=(\d+) min=(\d+) median=(\d+) p99=(\d+)$", re.M)


def entry_guest(
    stack: Stack, groups: tuple[str, ...], samples: int, traps: tuple[str, ...] = ()
) -> GuestSpec:
    words = [f"samples={samples}", *(("only", *groups) if groups else ())]
    return GuestSpec(
        *own_guest(stack, "entry"),
        " ".join(words),
        # The second vCPU only answers IPIs. The two take turns, so one CPU is enough for both.
        smp=2 if not groups or "ipi" in groups else 1,
        traps=traps,
        regions=True,
        only_named_traps=True,
    )


def read_costs(run: CountedRun) -> EntryCosts:
    if run.exit_code != 0:
        raise KvmeterError(f"the benchmark guest exited with code {run.exit_code}", run.console)
    unit = run.snapshot.host.tick_unit
    exits = {region.name: region.marked.counter("exits") for region in run.regions.complete}
    cases = {}
    for name, region, samples, *ticks in _TIME.findall(run.console):
        minimum, median, p99 = (int(value) if unit else None for value in ticks)
        cases[name] = EntryCost(name, int(samples), minimum, median, p99, exits.get(region))
    return EntryCosts(run.snapshot.host, unit, cases, texts_of("SKIP", run.console))


def measure(host: Host, spec: GuestSpec, seconds: float) -> EntryCosts:
    return read_costs(count(host, spec, seconds=seconds))


def measure_by_function(lab: Lab, spec: GuestSpec, seconds: float) -> EntryCosts:
    run = count(lab, replace(spec, append=f"{spec.append} trace"), seconds=seconds)
    costs = read_costs(run)
    kernel = kernel_symbols(lab.output("cat", "/proc/kallsyms"))
    medians = {name: case.median or 0 for name, case in costs.cases.items()}
    traced = functions_of_cases(run.console, medians, lab.read_trace(), kernel)
    cases, skipped = {}, list(costs.skipped)
    for name, case in costs.cases.items():
        cases[name] = replace(case, functions=traced.get(name))
        if name not in traced:
            skipped.append(f"the functions of {name}, which is too long to trace")
        elif not traced[name]:
            skipped.append(f"the functions of {name}, whose trace does not match the guest's clock")
    return replace(costs, cases=cases, skipped=skipped)


def _host_with_clock(choice: HostChoice, by_function: bool) -> HostChoice:
    if by_function:
        if choice.gdb_port:
            raise KvmeterError("--by-function needs the emulator's debugger itself: drop --gdb")
        choice = replace(choice.in_lab("--by-function"), traced=True)
    choice = replace(choice, needs_patches=False).resolved()
    quick_boot = (*choice.kernel_arguments, SKIP_TRACE_NAMES)
    return replace(choice.on(choice.kind.clocked_twin or choice.kind), kernel_arguments=quick_boot)


def run_benchmarks(
    choice: HostChoice,
    groups: tuple[str, ...],
    samples: int,
    mask: tuple[str, ...],
    seconds: float,
    by_function: bool,
) -> EntryCosts:
    clocked = _host_with_clock(choice, by_function)
    spec = replace(entry_guest(choice.stack, groups, samples), mask=mask)
    with open_host(clocked, memory_mib=spec.memory_mib) as host:
        log.info("Running the benchmarks")
        if by_function and isinstance(host, Lab):
            costs = measure_by_function(host, spec, seconds)
        else:
            costs = measure(host, spec, seconds)
        setup = {"linux": host.output("uname", "-r").strip(), "mask": ",".join(mask)}
        if isinstance(host, Lab):
            setup |= {"kvm": str(host.kvm_variant), "options": " ".join(clocked.options())}
    # The result names the host that was asked for, and not its twin.
    return replace(costs, host=choice.if_auto(clocked.kind).info, setup=setup)
