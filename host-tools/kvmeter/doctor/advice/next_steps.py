# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands that doctor suggests for looking closer. Every rule takes them from here."""

from kvmeter.doctor.evidence.case import Case

_EVENTS = {"port": "ioport", "mmio": "mmio", "msr": "msr", "reason": "vmexit"}

GUEST_INFO = "Add --guest-info with the guest's /proc/cpuinfo."
BOTH_INFOS = "Add --guest-info and --host-info, each with that machine's /proc/cpuinfo."
CONFIG = "Add --config with the VM's XML, Proxmox configuration or command line."
DURATION = "Add --duration, so that counts become rates."
TWO_READINGS = "Put two readings in one file, and give the time between them with --duration."
WAITING = "Add `virsh domstats NAME` to --exits, or run doctor on the VM's host."
KERNEL_LOG = "Add the host's `dmesg | grep _lock` to --exits."
STATUS = "Add the output of `virsh domstats NAME`, or of `info status`, to --exits."
GUEST_CODE = (
    "To find the code, run `kvmeter stat NAME --interval 5 --by-code` as root on the VM's host. "
    "With --guest-memory, it also names the functions of a Linux guest's kernel."
)


def exits_by(case: Case, *kinds: str) -> str:
    """How to get the exits by "reason", "port", "mmio" or "msr"."""
    if case.running:
        return "Run doctor as root on the VM's host, with --bpf or --perf."
    reports = " and ".join(f"`perf kvm stat report --event={_EVENTS[kind]}`" for kind in kinds)
    return f"Run `perf kvm stat record -p PID sleep 10`, and add {reports} to --exits."
