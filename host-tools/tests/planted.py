# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's own kernel as a guest, with the storms of storms/ planted in it."""

from collections import Counter
from pathlib import Path

from kvmeter.build.distribution.debian_guest import debian_root
from kvmeter.build.distribution.debian_kernel import debian_kernel
from kvmeter.build.programs import build_programs
from kvmeter.vm.spec import SKIP_TRACE_NAMES, GuestSpec

STORMS = Path(__file__).with_name("storms")
PROGRAMS = {"db": 1, "web": 2, "movable": 3}
# The exits of one round, by function, module, mode and reason.
IN_KERNEL = {
    ("planted_cpuid", "planted", "kernel", "cpuid"): 13,
    ("planted_port", "planted", "kernel", "io"): 3,
    ("planted_msr", "planted", "kernel", "msr_read"): 11,
    ("planted_mmio", "planted", "kernel", "tdp_misconfig"): 2,
    ("planted_cr3", "planted", "kernel", "cr3_write"): 7,
    ("ioread16be", None, "kernel", "io"): 5,
    ("ioread32be", None, "kernel", "tdp_misconfig"): 4,
    ("rdmsr_safe_regs", None, "kernel", "msr_read"): 8,
}
IN_PROGRAMS = {
    (f"{program}_{what}", program, "user", reason): times * exits
    for program, times in PROGRAMS.items()
    for what, reason, exits in (
        ("cpuid", "cpuid", 6),
        ("port", "io", 1),
        ("mmio", "tdp_misconfig", 1),
    )
}
PREPARE = """
# Bit 1 of the boot protocol's loadflags says that KASLR is on.
[ $(($(od -An -tu1 -j529 -N1 /sys/kernel/boot_params/data) & 2)) = 2 ]
insmod /planted.ko
# KVM takes the first access to a device's page as a fault, and only later ones as a misconfig.
devmem 0xfed00000
"""
ROUNDS_IN_KERNEL = "echo {} >/sys/module/planted/parameters/rounds"


def program(name):
    return build_programs("storms", STORMS / "programs") / name


def planted_guest(stack, script, with_drivers=False, append="", **options):
    kernel = debian_kernel("6.12")
    root = debian_root(stack, kernel) if with_drivers else stack.linux_root(("guest-exit",))
    root.add("planted.ko", kernel.own_module(STORMS / "planted"))
    for name in PROGRAMS:
        root.add_program(f"bin/{name}", program(name))
    root.add_text("script", script)
    append = f"quiet cryptomgr.notests {SKIP_TRACE_NAMES} {append} -- sh -e /script"
    return GuestSpec(kernel.image, root.cached(), append, **options)


def by_function(rows):
    """From rows as JSON has them, with keys like those above."""
    sums = Counter()
    for row in rows:
        sums[row["function"], row["module"], row["mode"], row["reason"]] += row["count"]
    return sums
