# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest, and the host that it is to run on."""

import math
import shlex
from contextlib import AbstractContextManager
from dataclasses import dataclass

from kvmeter.build.qemu import PROGRAM
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Host
from kvmeter.hosts.choose import LAB_MIB, HostChoice, bring_up
from kvmeter.output.formats import print_json
from kvmeter.progress import log
from kvmeter.vm.spec import GuestSpec

# A lab holds its disks in this machine's memory.
_MOST_DISK_MIB = 2048


@dataclass(frozen=True)
class GuestJob:
    choice: HostChoice
    spec: GuestSpec
    dry_run: bool

    def open_host(self) -> AbstractContextManager[Host]:
        choice = self.choice.resolved()
        return bring_up(choice, self.spec.smp, _memory_mib(choice, self.spec))

    def show(self, output: str) -> None:
        """Print a command that runs the guest, for --dry-run."""
        choice, spec = self.choice.resolved(), self.spec
        argv = [PROGRAM, *spec.options(**{role: str(path) for role, path in spec.files.items()})]
        if choice.kind.emulator:
            runnable = _in_lab(choice, spec)
        else:
            runnable = [str(choice.qemu_binary or choice.stack.qemu_program), *argv[1:]]
        if output == "json":
            print_json({"host": {"kind": choice.host}, "command": argv, "run_with": runnable})
        else:
            print(shlex.join(runnable))


def _memory_mib(choice: HostChoice, spec: GuestSpec) -> int:
    """What the guest needs of its host. A lab can fill only half of its memory with files."""
    if not spec.disks or not choice.kind.emulator:
        return spec.memory_mib
    choice.kind.check_size(spec.smp, spec.memory_mib + LAB_MIB)
    disk_mib = math.ceil(sum(disk.path.stat().st_size for disk in spec.disks) / 2**20)
    most = min(_MOST_DISK_MIB, (choice.kind.max_memory_mib - LAB_MIB - spec.memory_mib) // 2)
    if disk_mib > most:
        raise KvmeterError(
            f"the disks take {disk_mib:,} MiB, and {choice.kind.description} has room for "
            f"{most:,} beside this guest: shrink them with qemu-img convert -c -O qcow2"
        )
    return spec.memory_mib + 2 * disk_mib


def _in_lab(choice: HostChoice, spec: GuestSpec) -> list[str]:
    if any(disk.keeps_writes for disk in spec.disks):
        log.info("This command writes only to the lab's copy of each disk")
    size = (f"--smp={spec.smp}", f"--memory={_memory_mib(choice, spec) + LAB_MIB}")
    copies = (f"--copy={path}" for path in spec.files.values())
    qemu = spec.options(**{role: path.name for role, path in spec.files.items()})
    return ["kvmeter", "lab", "exec", *choice.options(), *size, *copies, "--", PROGRAM, *qemu]
