# SPDX-License-Identifier: GPL-2.0-or-later
"""Pick a host for a job, and bring it up."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from kvmeter.build.cache import content_key
from kvmeter.build.distribution.debian_kernel import debian_kernel
from kvmeter.build.kernel_config import Fragment
from kvmeter.build.ready_kernel import ReadyKernel
from kvmeter.build.sources import LINUX
from kvmeter.build.stack import Stack
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Host
from kvmeter.hosts.info import HostInfo, lab_info, this_machine
from kvmeter.hosts.kinds import AMD_LAB, DEFAULT_LAB, KINDS, NATIVE, HostKind
from kvmeter.hosts.kvm import KvmChoice
from kvmeter.hosts.lab import boot_lab
from kvmeter.hosts.lab_image import LabSpec, debian_lab, ready_lab, standard_lab
from kvmeter.hosts.native import NativeHost, native_obstacle, vendor_module
from kvmeter.progress import log

# What a lab needs for itself, beside its guest's memory.
LAB_MIB = 512
AUTO = "auto"
# x86 Linux takes a command line of 2,048 bytes, and our own arguments need some of them.
_MAX_APPEND_BYTES = 1500
_ONLY_WITH_PATCHES = "exits by reason, their times, and CR3, INVPCID and INVLPG counts"


@dataclass(frozen=True)
class HostChoice:
    stack: Stack = field(default_factory=Stack)
    host: str = AUTO
    kvm: KvmChoice = field(default_factory=KvmChoice)
    # Whether "auto" should pass over a machine with a stock KVM, unless that is asked for.
    needs_patches: bool = True
    # For this machine: a patched QEMU that is installed, in place of one that kvmeter builds.
    qemu_binary: Path | None = None
    # For a lab: whether its own kernel has the guest series, and more arguments for that kernel.
    switches: bool = False
    kernel_arguments: tuple[str, ...] = ()
    # For a lab: the series of Debian's own kernel, to boot in place of the one that we build.
    debian_series: str | None = None
    # For a lab: the user's own build, likewise.
    ready_kernel: ReadyKernel | None = None
    # For a lab: the user's options and arguments for its kernel. They do not reach a guest's.
    own_config: Fragment | None = None
    own_arguments: str = ""
    gdb_port: int | None = None
    # For a lab: see LabSpec.
    traced: bool = False

    @property
    def kind(self) -> HostKind:
        """Only valid once "auto" has been replaced, by resolved() or if_auto()."""
        return KINDS[self.host]

    @property
    def info(self) -> HostInfo:
        return lab_info(self.host) if self.kind.emulator else this_machine()

    def options(self) -> list[str]:
        """The options of the kvmeter command that choose this lab."""
        stack = self.stack
        values = {
            "host": self.host,
            "kvm": self.kvm.variant,
            "debian-kernel": self.debian_series,
            "host-kernel": self.ready_kernel and self.ready_kernel.image,
            "host-modules": self.ready_kernel and self.ready_kernel.modules,
            "kernel-config": self.own_config and self.own_config.path,
            "host-append": self.own_arguments,
            "gdb": self.gdb_port,
            "linux": not stack.linux_source and stack.linux != Stack.linux and stack.linux,
            "qemu": stack.qemu != Stack.qemu and stack.qemu,
            "linux-source": stack.linux_source,
            "qemu-source": stack.qemu_source,
        }
        parameters = [f"--kvm-param={name}={value}" for name, value in self.kvm.parameters]
        return [f"--{name}={value}" for name, value in values.items() if value] + parameters

    def on(self, kind: HostKind) -> "HostChoice":
        return replace(self, host=kind.name)

    def if_auto(self, kind: HostKind) -> "HostChoice":
        return self.on(kind) if self.host == AUTO else self

    def with_kvm(self, variant: str | None) -> "HostChoice":
        return replace(self, kvm=replace(self.kvm, variant=variant))

    def with_shadow_paging(self, shadow: bool) -> "HostChoice":
        module = self.kind.kvm_module or vendor_module()
        return self.with_parameters(
            (("npt" if module == "kvm_amd" else "ept", str(int(not shadow))),)
        )

    def with_parameters(self, more: tuple[tuple[str, str], ...]) -> "HostChoice":
        parameters = tuple(dict(self.kvm.parameters + more).items())
        return replace(self, kvm=replace(self.kvm, parameters=parameters))

    def in_lab(self, option: str, default: HostKind = DEFAULT_LAB) -> "HostChoice":
        """The same choice, for an option that only a lab can honour."""
        choice = self.if_auto(default)
        if not choice.kind.emulator:
            raise KvmeterError(f"{option} is for a lab: choose --host intel or --host amd")
        return choice

    def with_debian_kernel(self, series: str) -> "HostChoice":
        choice = replace(self.in_lab("--debian-kernel"), debian_series=series)
        if self.kvm.variant == "patched" and series not in LINUX.packages:
            raise KvmeterError(f"the patches are not for Linux {series}: drop --kvm patched")
        return choice.with_kvm(self.kvm.variant or "stock")

    def with_ready_kernel(self, kernel: ReadyKernel) -> "HostChoice":
        choice = replace(self.in_lab("--host-kernel"), ready_kernel=kernel)
        if self.kvm.variant not in (None, kernel.variant):
            raise KvmeterError(f"{kernel.modules} has the {kernel.variant} KVM: drop --kvm")
        return choice

    def with_own_arguments(self, text: str) -> "HostChoice":
        text = " ".join(text.split())
        if not text.isascii() or not text.isprintable() or len(text) > _MAX_APPEND_BYTES:
            raise KvmeterError(f"--host-append takes up to {_MAX_APPEND_BYTES:,} ASCII characters")
        return replace(self.in_lab("--host-append"), own_arguments=text)

    def with_debugger(self, port: int) -> "HostChoice":
        choice = replace(self.if_auto(AMD_LAB), gdb_port=port)
        if not choice.kind.has_gdb_stub:
            raise KvmeterError(
                f"gdb cannot attach to {choice.kind.description}: choose --host amd, or drop --gdb"
            )
        return choice

    @cached_property
    def lab_stack(self) -> Stack:
        """What builds the lab's own kernel."""
        return replace(self.stack, own_config=self.own_config) if self.own_config else self.stack

    @property
    def patch_obstacle(self) -> str | None:
        """Why a lab with the chosen kernel cannot have the patched KVM, if it cannot."""
        if self.ready_kernel:
            is_stock = self.ready_kernel.variant == "stock"
            return f"{self.ready_kernel.modules} has the stock KVM" if is_stock else None
        if self.debian_series:
            fits = self.debian_series in LINUX.packages
            return None if fits else f"the patches are not for Linux {self.debian_series}"
        return self.lab_stack.patch_obstacle

    @property
    def carries_patches(self) -> bool:
        """Whether the lab brings the patched KVM. Where that costs a build, it must be wanted."""
        if not self.kind.is_booted:
            return False
        if self.debian_series or self.stack.linux_source or self.own_config:
            return self.kvm.variant != "stock" and not self.patch_obstacle
        return not self.patch_obstacle

    def describe_kernel(self) -> str:
        """One line that changes whenever the lab's kernel does."""
        if ready := self.ready_kernel:
            modules = {
                path.name: path.read_bytes() for path in ready.lab_modules(self.kind.kvm_files[1])
            }
            parts = [f"Linux {ready.release} {content_key(ready.image.read_bytes(), modules)}"]
        else:
            source = self.stack.pristine_linux
            patches = "none" if self.stack.patch_obstacle else self.stack.kvm_queue.key
            parts = [f"Linux {source.release} {source.key}", f"patches {patches}"]
        options = self.own_config.options if self.own_config else ()
        return ", ".join(filter(None, [*parts, *options, self.own_arguments]))

    def _kernel_spec(self) -> LabSpec:
        if self.switches and (self.debian_series or self.ready_kernel):
            option = "--debian-kernel" if self.debian_series else "--host-kernel"
            raise KvmeterError(f"this needs the switches of our own kernel: drop {option}")
        if self.ready_kernel:
            return ready_lab(self.stack, self.host, self.ready_kernel)
        if self.debian_series:
            kernel = debian_kernel(self.debian_series)
            return debian_lab(self.stack, self.host, kernel, self.carries_patches)
        spec = standard_lab(self.lab_stack, self.host, self.carries_patches)
        if not self.switches:
            return spec
        # The series changes no header that a module sees, so the same modules fit.
        switched = self.lab_stack.with_switches.kernel
        return replace(spec, kernel=switched.image, vmlinux=switched.vmlinux)

    def lab_spec(self) -> LabSpec:
        if self.kvm.variant != "stock" and (obstacle := self.patch_obstacle):
            if self.kvm.variant:
                raise KvmeterError(f"this needs the patched KVM, but {obstacle}")
            log.warning("Measuring without the patches, because %s.", obstacle)
            log.warning("These will be missing: %s.", _ONLY_WITH_PATCHES)
        # The symbols in a file are at the addresses that the kernel was linked for.
        fixed = ("nokaslr",) if self.gdb_port else ()
        arguments = (*self.kernel_arguments, *fixed, *self.own_arguments.split())
        return replace(self._kernel_spec(), kernel_arguments=arguments, gdb_port=self.gdb_port)

    def guest_obstacle(self) -> str | None:
        """Why this host cannot run a guest on the KVM that is asked for, if it cannot."""
        return native_obstacle(self.kvm) if self.kind is NATIVE else None

    def size_obstacle(self, cpus: int, memory_mib: int) -> str | None:
        """Why this host has no room for a guest of that size, if it has none."""
        for unit, needed, most in (
            ("CPUs", cpus, self.kind.max_cpus),
            ("MiB", memory_mib, self.kind.max_memory_mib - LAB_MIB),
        ):
            if self.kind.is_booted and needed > most:
                return f"it needs {needed} {unit}, and this lab gives a guest at most {most}"
        return None

    def resolved(self) -> "HostChoice":
        """The same choice with a host that can run a guest, in place of "auto"."""
        if self.host != AUTO:
            if obstacle := self.guest_obstacle():
                raise KvmeterError(f"this machine cannot be the host: {obstacle}; try --host intel")
            return self
        variant = self.kvm.variant or ("patched" if self.needs_patches else None)
        if obstacle := self.on(NATIVE).with_kvm(variant).guest_obstacle():
            log.info("Using the Intel lab, not this machine: %s", obstacle)
            return self.on(DEFAULT_LAB)
        log.info("Using this machine's own KVM")
        return self.on(NATIVE)


def bring_up(choice: HostChoice, cpus: int, memory_mib: int) -> AbstractContextManager[Host]:
    """A host with room for a guest. A spinning vCPU can hang a lab that has fewer CPUs."""
    if choice.kind is NATIVE:
        return nullcontext(NativeHost(choice.stack, choice.qemu_binary))
    choice.kind.check_size(cpus, memory_mib + LAB_MIB)
    spec = replace(
        choice.lab_spec(), cpus=cpus, memory_mib=memory_mib + LAB_MIB, traced=choice.traced
    )
    return boot_lab(spec, choice.kvm)


def open_host(
    choice: HostChoice, cpus: int = 1, memory_mib: int = 512
) -> AbstractContextManager[Host]:
    """Like bring_up, for a choice that may still be "auto"."""
    return bring_up(choice.resolved(), cpus, memory_mib)
