# SPDX-License-Identifier: GPL-2.0-or-later
"""Gather the evidence from a VM that runs, without changing it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvmeter.attribution.running import CodeSampler
from kvmeter.attribution.wishes import CodeWishes
from kvmeter.counters import live
from kvmeter.counters.code import Code
from kvmeter.counters.readings import in_parallel
from kvmeter.counters.render.code import caveats
from kvmeter.counters.tracers import Wishes
from kvmeter.doctor.evidence.activity import Activity
from kvmeter.doctor.evidence.case import Case
from kvmeter.doctor.evidence.config import VmConfig
from kvmeter.doctor.evidence.cpu_info import VENDORS
from kvmeter.doctor.evidence.cpu_models import PTI_FLAGS
from kvmeter.doctor.evidence.files import parse_configs, read_cpus
from kvmeter.doctor.evidence.paste import parse_paste
from kvmeter.doctor.evidence.snapshots import from_snapshot
from kvmeter.errors import KvmeterError
from kvmeter.progress import log
from kvmeter.vm.qmp import RefusedError

_FLAGS = (
    *(*PTI_FLAGS, "aes", "avx", "x2apic", "hypervisor", "kvm", "kvmclock"),
    *("kvm-poll-control", "kvm-pv-unhalt"),
    *("hv-stimer", "hv-time", "hv-relaxed", "hv-vapic", "hv-ipi", "hv-passthrough"),
)


def _configuration(vm: live.Vm) -> VmConfig:
    origin = f"the settings of {vm.name}"
    if not (found := vm.configuration()):
        return VmConfig(origin)
    # What is unusual in a command line is no reason to leave the exits unread.
    try:
        return parse_configs(parse_paste(origin, found.text.encode(errors="replace")))[0]
    except KvmeterError as error:
        return VmConfig(origin, notes=(f"Could not read {error}.",))


def _with_real_cpu(config: VmConfig, vm: live.Vm) -> VmConfig:
    """What the guest really got, where the settings say only what was asked for."""
    with vm.connect() as session, suppress(RefusedError):
        cpu = session.monitor.execute("query-cpus-fast")[0]["qom-path"]
        values = {}
        for name in ("vendor", "type", *_FLAGS):
            with suppress(RefusedError):
                values[name] = session.monitor.execute("qom-get", {"path": cpu, "property": name})
        switches = {name: value for name, value in values.items() if isinstance(value, bool)}
        if switches.get("hv-passthrough"):
            switches |= {name: True for name in switches if name.startswith("hv-")}
        return replace(
            config,
            model=config.model or str(values.get("type", "")).removesuffix("-x86_64-cpu") or None,
            effective=switches,
            vendor=VENDORS.get(str(values.get("vendor")), config.vendor),
        )
    return config


def _status(vm: live.Vm) -> Iterator[Activity]:
    with vm.connect() as session, suppress(RefusedError):
        sign = "running" if session.monitor.execute("query-status")["running"] else "paused"
        yield Activity(f"the status of {vm.name}", counters={sign: 1}, is_log=True)


def _watch(vm: live.Vm, seconds: float, wishes: Wishes) -> Activity:
    snapshot = live.Sampler(vm, addresses=True, **wishes).interval(seconds)
    activity = from_snapshot(f"{vm.name} ({' and '.join(snapshot.sources)})", snapshot, vm.name)
    if not activity.counters.get("pf_fixed"):
        return activity
    return replace(activity, faults_ever=vm.snapshot().total("pf_fixed"))


def _with_code(case: Case, vm: live.Vm, seconds: float, wishes: Wishes, asked: CodeWishes) -> Case:
    """It takes an interval of its own, because its tracer makes each exit slower."""
    sampler = CodeSampler(vm, asked, code_is_optional=True, **wishes)
    code = sampler.interval(seconds).code or Code(())
    watched, *others = case.activities
    notes = (*watched.notes, *caveats(code), *(f"{refusal}." for refusal in code.refused))
    return replace(case, code=code, activities=(replace(watched, notes=notes), *others))


def _examine(vm: live.Vm, seconds: float, wishes: Wishes) -> tuple[Case, str | None]:
    """Also returns why its exits could not be read, since the settings are worth judging still."""
    config = _configuration(vm)
    hosts = read_cpus([Path("/proc/cpuinfo")]) if vm.process() else []
    activities, failure = [], None
    try:
        activities.append(_watch(vm, seconds, wishes))
    except live.NotAcceleratedError:
        config = replace(config, uses_kvm=False, emulated_because="KVM is not in use", notes=())
    except live.NoStatisticsError as error:
        failure = str(error)
    else:
        if activities[0].exits is None:
            failure = (
                f"the exits of {vm.name} could not be read: run doctor as root, or name the VM "
                "with --qmp or --domain"
            )
        notes = () if config.tools else config.notes
        config = replace(config, uses_kvm=True, emulated_because=None, notes=notes)
    if isinstance(vm, live.QmpVm) and config.uses_kvm is not False:
        config = _with_real_cpu(config, vm)
        activities += _status(vm)
    named = tuple(replace(host, origin="this host's /proc/cpuinfo") for host in hosts)
    return Case((), named, config, tuple(activities), vm.name, running=True), failure


def examine_all(
    selection: live.Selection, seconds: float, wishes: Wishes, code: CodeWishes | None = None
) -> tuple[list[Case], dict[str, str]]:
    """Returns the VMs that answered, and why each of the others did not."""
    vms = selection.required_vms()
    wishes = selection.narrowed(wishes)
    cases = {}

    def job(vm: live.Vm) -> Iterator[live.Reading]:
        try:
            cases[vm.name], failure = _examine(vm, seconds, wishes)
            if code and not failure and cases[vm.name].activities:
                cases[vm.name] = _with_code(cases[vm.name], vm, seconds, wishes, code)
        except (KvmeterError, OSError) as error:
            failure = str(error)
        except (LookupError, TypeError) as error:
            failure = f"{vm.name} does not answer as QEMU does: {error!r}"
        if failure:
            yield live.Reading(vm.name, error=failure)

    log.info("Watching for %g s", seconds)
    failures = {reading.vm: str(reading.error) for reading in in_parallel(vms, job)}
    if selection.failure:
        failures["libvirt"] = str(selection.failure)
    return [cases[vm.name] for vm in vms if vm.name in cases], failures
