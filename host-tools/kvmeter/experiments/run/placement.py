# SPDX-License-Identifier: GPL-2.0-or-later
"""Decide which host counts each configuration and which times it, or why none can."""

from dataclasses import dataclass, replace

from kvmeter.build.stack import GUEST_LINUX
from kvmeter.errors import KvmeterError
from kvmeter.experiments.define.definition import Experiment
from kvmeter.experiments.define.factors import Setup
from kvmeter.experiments.define.workloads import WORK
from kvmeter.experiments.results import Levels, Skipped
from kvmeter.experiments.run.host_state import describe, host_iret_obstacle
from kvmeter.experiments.run.proof import mismatch
from kvmeter.experiments.run.schedule import Slot
from kvmeter.hosts.choose import AUTO, HostChoice
from kvmeter.hosts.keeper import HostKeeper
from kvmeter.hosts.kinds import DEFAULT_LAB
from kvmeter.vm.spec import SKIP_TRACE_NAMES

Placed = list[tuple[Levels, HostChoice]]


class NothingToRunError(KvmeterError):
    """Every configuration of an experiment is skipped."""


@dataclass(frozen=True)
class HostPlan:
    counting: Placed
    timing: Placed
    skipped: tuple[Skipped, ...]

    @property
    def placed(self) -> Placed:
        return self.counting + self.timing

    def host_of(self, slot: Slot) -> HostChoice:
        placed = self.counting if slot.purpose == "count" else self.timing
        return next(host for levels, host in placed if levels == slot.levels)


def _for_guest(choice: HostChoice, setup: Setup) -> HostChoice:
    choice = choice.with_parameters(setup.kvm_parameters)
    if choice.kind.is_booted:
        choice = replace(choice, kernel_arguments=(*choice.kernel_arguments, SKIP_TRACE_NAMES))
    return choice if setup.shadow_paging is None else choice.with_shadow_paging(setup.shadow_paging)


def _counting_host(choice: HostChoice, setup: Setup) -> HostChoice:
    """Counts need the patched KVM, so a lab stands in for a machine without it."""
    choice = choice.with_kvm("patched")
    host = _for_guest(choice, setup)
    if choice.kind.is_booted or not (host.guest_obstacle() or setup.host_iret):
        return host
    lab = replace(choice.on(DEFAULT_LAB), switches=choice.stack.linux == GUEST_LINUX)
    # This machine's parameters need not mean anything to the lab's KVM.
    return _for_guest(replace(lab, kvm=replace(lab.kvm, parameters=())), setup)


def _timing_host(choice: HostChoice, setup: Setup) -> HostChoice:
    if not setup.on_host:
        return _for_guest(choice, setup)
    # A lab runs without mitigations. As the thing measured, it gets those that a guest gets.
    arguments = ("mitigations=auto", *setup.switches) if choice.kind.is_booted else ()
    return replace(choice, kernel_arguments=arguments)


def _guest_only_level(experiment: Experiment, levels: Levels) -> str | None:
    for name, level in levels.items():
        if experiment.setups[name][level].needs_guest:
            return f"only a guest can have {name}={level}"
    if (vcpus := (experiment.guest + experiment.setup(levels)).vcpus or 1) > 1:
        return f"the host's side runs on one CPU, not on {vcpus}"
    if placed := next((place for place in experiment.files if place.parent != WORK), None):
        return f"only a guest can be given the file {placed}"
    if experiment.fixed.needs_guest:
        return "only a guest can have the levels under [fixed]"
    if all(workload.needs_guest for workload in experiment.workloads):
        return "its workloads run only in a guest"
    return None


def _timing_obstacle(
    host: HostChoice, setup: Setup, files: list[str], keeper: HostKeeper
) -> str | None:
    where = host.info.description
    if not host.info.tick_unit:
        twin = host.kind.clocked_twin
        hint = f"; --host {twin.name} counts instructions" if twin else ""
        return f"{where} has no clock worth reading{hint}"
    if not setup.on_host and (obstacle := host.guest_obstacle()):
        return f"{where} cannot run that guest: {obstacle}"
    if host.kind.is_booted:
        needs_series = setup.host_iret or (setup.on_host and setup.needs_patched_kernel)
        if needs_series and not host.switches:
            return f"the host's switches exist only for Linux {GUEST_LINUX}"
        return None
    if setup.host_iret and (obstacle := host_iret_obstacle(keeper.at(host))):
        return f"{where} cannot return by IRET: {obstacle}"
    if setup.on_host and (difference := mismatch(setup, describe(keeper.at(host), files))):
        return f"{where} is not set up for it: {difference}"
    return None


def plan_hosts(experiment: Experiment, choice: HostChoice, keeper: HostKeeper) -> HostPlan:
    if choice.host == AUTO:
        choice = choice.on(replace(choice, needs_patches=False).resolved().kind)
    setups = [(levels, experiment.setup(levels)) for levels in experiment.design.configurations]
    # All configurations get the same host kernel, or the kernel would be a factor too.
    if any(setup.on_host or setup.host_iret is not None for _, setup in setups):
        choice = replace(
            choice, switches=choice.kind.is_booted and choice.stack.linux == GUEST_LINUX
        )
    counting, timing, skipped, files = [], [], [], experiment.expected_files
    for levels, setup in setups:
        host = _timing_host(choice, setup)
        obstacle = _guest_only_level(experiment, levels) if setup.on_host else None
        if not (obstacle := obstacle or _timing_obstacle(host, setup, files, keeper)):
            timing.append((levels, host))
        counter = (
            None if setup.on_host or choice.guest_obstacle() else _counting_host(choice, setup)
        )
        if counter and counter.kind.is_booted and counter.patch_obstacle:
            obstacle = obstacle or f"timed, but not counted: {counter.patch_obstacle}"
        elif counter and (counter.switches or not setup.host_iret):
            counting.append((levels, counter))
            obstacle = obstacle and f"counted, but not timed: {obstacle}"
        if obstacle:
            skipped.append(Skipped(levels, obstacle))
    if not counting and not timing:
        raise NothingToRunError(f"no part of {experiment.design.name} can run: {skipped[0].reason}")
    return HostPlan(counting, timing, tuple(skipped))
