# SPDX-License-Identifier: GPL-2.0-or-later
"""Pick a host for a job, and bring it up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvmeter.build.stack import Stack
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Host
from kvmeter.hosts.info import HostInfo, cpu_flags, lab_info, this_machine
from kvmeter.hosts.kvm import KvmChoice
from kvmeter.hosts.lab import boot_lab
from kvmeter.hosts.lab_image import standard_lab
from kvmeter.hosts.native import NativeHost, native_obstacle
from kvmeter.progress import log

# What a lab needs for itself, beside its guest's memory.
LAB_MIB = 512


@dataclass(frozen=True)
class HostChoice:
    stack: Stack = field(default_factory=Stack)
    host: str = "auto"
    kvm: KvmChoice = field(default_factory=KvmChoice)
    # Whether "auto" should pass over a machine with a stock KVM, unless that is asked for.
    needs_patches: bool = True
    # For this machine: a patched QEMU that is installed, in place of one that kvmeter builds.
    qemu_binary: Path | None = None
    # For a lab: whether its own kernel has the guest series, and more arguments for that kernel.
    switches: bool = False
    kernel_arguments: tuple[str, ...] = ()

    @property
    def info(self) -> HostInfo:
        """Of a choice that names its host."""
        return this_machine() if self.host == "native" else lab_info(self.host)

    @property
    def is_booted(self) -> bool:
        """Whether kvmeter starts the host's kernel, and so decides its arguments."""
        return self.host != "native"

    def with_shadow_paging(self, shadow: bool) -> "HostChoice":
        is_amd = "svm" in cpu_flags() if self.host == "native" else self.host == "amd"
        return self.with_parameters((("npt" if is_amd else "ept", str(int(not shadow))),))

    def with_parameters(self, more: tuple[tuple[str, str], ...]) -> "HostChoice":
        parameters = tuple(dict(self.kvm.parameters + more).items())
        return replace(self, kvm=replace(self.kvm, parameters=parameters))

    def guest_obstacle(self) -> str | None:
        """Why a host that is named cannot run a guest on such a KVM, if it cannot."""
        return native_obstacle(self.kvm) if self.host == "native" else None

    def resolve(self) -> str:
        """native, intel or amd."""
        if self.host == "native" and (obstacle := native_obstacle(self.kvm)):
            raise KvmeterError(f"this machine cannot be the host: {obstacle}; try --host intel")
        if self.host != "auto":
            return self.host
        variant = self.kvm.variant or ("patched" if self.needs_patches else None)
        if obstacle := native_obstacle(replace(self.kvm, variant=variant)):
            log.info("Using the Intel lab, not this machine: %s", obstacle)
            return "intel"
        log.info("Using this machine's own KVM")
        return "native"


@contextmanager
def open_host(
    choice: HostChoice, cpus: int = 1, memory_mib: int = 512, programs: tuple[Path, ...] = ()
) -> Iterator[Host]:
    """A host with room for a guest. A spinning vCPU can hang a lab that has fewer CPUs."""
    kind = choice.resolve()
    if kind == "native":
        yield NativeHost(choice.stack, choice.qemu_binary)
        return
    spec = standard_lab(choice.stack, kind)
    spec = replace(spec, cpus=cpus, memory_mib=memory_mib + LAB_MIB, programs=programs)
    spec = replace(spec, kernel_arguments=choice.kernel_arguments)
    if choice.switches:
        # The series changes no header that a module sees, so the same modules fit.
        spec = replace(spec, kernel=choice.stack.with_switches.kernel.image)
    with boot_lab(spec, choice.kvm) as lab:
        yield lab
