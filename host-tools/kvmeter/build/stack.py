# SPDX-License-Identifier: GPL-2.0-or-later
"""Everything that one choice of sources builds. Each part is built when it is first asked for."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kvmeter.build import kernel, qemu
from kvmeter.build.cache import data_directory
from kvmeter.build.initramfs import Initramfs
from kvmeter.build.kernel_config import Fragment
from kvmeter.build.kvm_modules import build_kvm_modules
from kvmeter.build.patch_queue import PatchQueue
from kvmeter.build.programs import build_programs
from kvmeter.build.requirements import require
from kvmeter.build.selftest import build_selftest
from kvmeter.build.sources import LINUX, QEMU, Source, pristine_source
from kvmeter.errors import KvmeterError

GUEST_LINUX = "6.12"


@dataclass(frozen=True)
class Stack:
    linux: str = "6.12"
    qemu: str = "10.0"
    linux_source: Path | None = None
    qemu_source: Path | None = None
    # Names of the .config fragments beside this module.
    kernel_config: tuple[str, ...] = ("lab",)
    # Whether the kernel has the switches of guest-tests/kernel-patches.
    switches: bool = False
    # The user's options, on top of `kernel_config`.
    own_config: Fragment | None = None

    def prepare(self) -> dict[str, str]:
        """Find what is missing or does not apply, before minutes of building.

        Returns the exact releases.
        """
        require(*kernel.TOOLS, *qemu.TOOLS, "busybox")
        if not self.patch_obstacle:
            self.kvm_queue.patched_files(self.pristine_linux.tree)
        self.qemu_queue.patched_files(self.pristine_qemu.tree)
        return {"linux": self.pristine_linux.release, "qemu": self.pristine_qemu.release}

    @cached_property
    def pristine_linux(self) -> Source:
        return pristine_source(LINUX, self.linux, self.linux_source)

    @cached_property
    def pristine_qemu(self) -> Source:
        return pristine_source(QEMU, self.qemu, self.qemu_source)

    @cached_property
    def kvm_queue(self) -> PatchQueue:
        if self.linux not in LINUX.packages:
            versions = " and ".join(LINUX.packages)
            raise KvmeterError(f"the patches are for Linux {versions}, not {self.linux}")
        return PatchQueue(data_directory("kvm-patches"), self.linux)

    @cached_property
    def patch_obstacle(self) -> str | None:
        """Why the user's own tree cannot have the patched KVM, if it cannot."""
        if not self.linux_source:
            return None
        tree = self.pristine_linux.tree
        try:
            self.kvm_queue.patched_files(tree)
        except KvmeterError as error:
            return str(error)
        return None

    @cached_property
    def qemu_queue(self) -> PatchQueue:
        return PatchQueue(data_directory("qemu-patches"), self.qemu)

    @cached_property
    def kernel(self) -> kernel.Kernel:
        source = self.pristine_linux
        patched = self.guest_queue.patched_files(source.tree) if self.switches else {}
        return kernel.build_kernel(source, self.kernel_config, patched, self.own_config)

    @cached_property
    def guest_queue(self) -> PatchQueue:
        return PatchQueue(data_directory("guest-tests") / "kernel-patches", GUEST_LINUX)

    @cached_property
    def with_switches(self) -> "Stack":
        """The same, but its kernel has the guest series, which exists for one Linux only."""
        source = self.linux_source if self.linux == GUEST_LINUX else None
        return replace(self, linux=GUEST_LINUX, linux_source=source, switches=True)

    @cached_property
    def patched_modules(self) -> Path:
        return build_kvm_modules(self.kernel, self.kvm_queue)

    @cached_property
    def selftest(self) -> Path:
        return build_selftest(self.pristine_linux, self.kvm_queue)

    @cached_property
    def qemu_prefix(self) -> Path:
        return qemu.build_qemu(self.pristine_qemu, self.qemu_queue)

    @property
    def qemu_program(self) -> Path:
        return self.qemu_prefix / "bin" / qemu.PROGRAM

    @cached_property
    def bare_guests(self) -> Path:
        return build_programs("bare guests", data_directory("guest-tests"), "bare")

    @cached_property
    def linux_programs(self) -> Path:
        return build_programs("Linux guest programs", data_directory("guest-tests"), "linux")

    def linux_root(self, programs: tuple[str, ...] = ()) -> Initramfs:
        """With all of our programs, or with those that are named."""
        root = Initramfs()
        root.add_busybox()
        root.add_program("init", self.linux_programs / "init")
        for name in [f"bin/{program}" for program in programs] or ["bin"]:
            root.add(name, self.linux_programs / name)
        return root

    @cached_property
    def linux_initrd(self) -> Path:
        return self.linux_root().cached()
