# SPDX-License-Identifier: GPL-2.0-or-later
"""Record what a result was measured with. A run can be resumed only if none of it has changed."""

import os
from collections.abc import Iterable
from pathlib import Path

from kvmeter.build.cache import content_key, read_tree
from kvmeter.experiments.define.definition import Experiment
from kvmeter.experiments.run.host_state import describe
from kvmeter.experiments.run.placement import HostPlan, Placed
from kvmeter.hosts.keeper import HostKeeper
from kvmeter.version import VERSION


def _joined(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))


def _hosts(placed: Placed) -> str:
    return _joined(host.info.description for _, host in placed)


def _hashes(paths: Iterable[Path]) -> str:
    contents = ((p.name, read_tree(p) if p.is_dir() else p.read_bytes()) for p in paths)
    return _joined(f"{name} {content_key(content)}" for name, content in contents)


def gather_context(experiment: Experiment, hosts: HostPlan, keeper: HostKeeper) -> dict[str, str]:
    placed = [(experiment.setup(levels), host) for levels, host in hosts.placed]
    guests = [setup for setup, _ in placed if not setup.on_host]
    stack = placed[0][1].stack
    context = {
        "kvmeter": VERSION,
        "experiment file": content_key(experiment.text),
        "counted on": _hosts(hosts.counting),
        "timed on": _hosts(hosts.timing),
        "timed with KVM": _joined(
            " ".join([host.kvm.variant or "", *map("=".join, host.kvm.parameters)]).strip()
            for _, host in hosts.timing
            if host.kvm.variant or host.kvm.parameters
        ),
        "workload program": _hashes([stack.linux_programs / "bin/workload"]),
        "workload files": _hashes(experiment.files.values()),
        "own guest kernel": _hashes(setup.kernel for setup in guests if setup.kernel),
    }
    if guests and (own_qemu := placed[0][1].qemu_binary):
        context["QEMU"] = _hashes([own_qemu])
    elif guests:
        context["QEMU"] = f"{stack.pristine_qemu.release}, patches {stack.qemu_queue.key}"
    if not all(setup.kernel for setup in guests):
        kernel = stack.with_switches.kernel
        context["guest kernel"] = f"Linux {kernel.source.release} with switches, {kernel.key}"
    for _, host in placed:
        if host.kind.is_booted:
            context["lab"] = host.describe_kernel()
        elif "processor" not in context:
            observed = describe(keeper.at(host))
            context["processor"] = observed.get("cpu", "unknown")
            context["host kernel"] = observed["kernel"]
            context["CPUs allowed"] = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    return {name: text for name, text in context.items() if text}
