# SPDX-License-Identifier: GPL-2.0-or-later
"""The processes of VMs on this machine, as /proc shows them."""

import os
import re
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

_QEMU_PROGRAM = re.compile(r"(^|/)(qemu[^/]*|kvm)$")
# QEMU names its threads so with -name debug-threads=on, which libvirt and Proxmox give it.
# The other names are those of Firecracker, Cloud Hypervisor, crosvm and kvmtool.
_VCPU_THREAD = re.compile(r"(?:CPU (?=\d+/KVM)|fc_vcpu |vcpu|crosvm_vcpu|kvm-vcpu-)(\d+)(?:/KVM)?")
_VCPU_FILE = re.compile(r"anon_inode:kvm-vcpu:(\d+)")
KVM_DEBUGFS = Path("/sys/kernel/debug/kvm")


def kernel_file(path: str) -> bytes:
    """open() makes twice the system calls, and a scrape reads some thousands of these files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 1 << 16), b""))
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class LocalProcess:
    # Or the id of any of its threads.
    pid: int
    argv: tuple[str, ...]
    # The index of the vCPU that each thread runs, if the VM has told us.
    known_threads: Mapping[int, int] | None = None

    @property
    def is_qemu(self) -> bool:
        return bool(_QEMU_PROGRAM.search(self.argv[0]))

    def threads(self) -> list[int]:
        with suppress(OSError):
            return sorted(map(int, os.listdir(f"/proc/{self.pid}/task")))  # noqa: PTH208
        return []

    def vcpu_threads(self) -> Mapping[int, int]:
        """The index of the vCPU that each thread runs. Empty if that cannot be told."""
        if self.known_threads:
            return self.known_threads
        threads, found = self.threads(), {}
        for thread in threads:
            with suppress(OSError):
                name = os.fsdecode(kernel_file(f"/proc/{self.pid}/task/{thread}/comm"))
                if match := _VCPU_THREAD.fullmatch(name.rstrip()):
                    found[thread] = int(match[1])
        return found or _vcpu_threads_in_debugfs(threads)

    def descriptors(self) -> dict[int, str]:
        """What each of its descriptors leads to."""
        found = {}
        with os.scandir(f"/proc/{self.pid}/fd") as files:
            for file in files:
                with suppress(FileNotFoundError):
                    found[int(file.name)] = os.readlink(file)  # noqa: PTH115
        return found

    def vcpu_ids(self) -> list[int] | None:
        """KVM's numbers for its vCPUs, in order. None if we may not look."""
        try:
            matches = map(_VCPU_FILE.fullmatch, self.descriptors().values())
        except PermissionError:
            return None
        except OSError:
            return []
        return sorted({int(match[1]) for match in matches if match})


def vcpus_in_debugfs(vm: Path) -> list[Path]:
    """The directories of a VM's vCPUs, in the order of KVM's numbers for them."""
    return sorted(vm.glob("vcpu*/"), key=lambda vcpu: int(vcpu.name.removeprefix("vcpu")))


def _runner(vcpu: Path) -> int:
    """Since Linux 6.0, KVM tells root the thread of a vCPU. It is 0 until the vCPU has run."""
    return int((vcpu / "pid").read_bytes())


def vms_in_debugfs(threads: Collection[int]) -> list[Path]:
    """The directories of the VMs that these threads run, or have made and not yet run."""

    def is_made_here(vm: Path) -> bool:
        return int(vm.name.partition("-")[0]) in threads

    def is_here(vm: Path) -> bool:
        with suppress(OSError):
            vcpus = vcpus_in_debugfs(vm)
            runner = next(filter(None, map(_runner, vcpus)), None)
            return runner in threads if runner else bool(vcpus) and is_made_here(vm)
        return False

    # KVM names a VM for the thread that made it. That may have ended, and its id be reused.
    vms = [KVM_DEBUGFS / name for name in os.listdir(KVM_DEBUGFS) if name[0].isdigit()]  # noqa: PTH208
    return list(filter(is_here, filter(is_made_here, vms))) or list(filter(is_here, vms))


def _vcpu_threads_in_debugfs(threads: list[int]) -> dict[int, int]:
    with suppress(OSError):
        for vm in vms_in_debugfs(set(threads)):
            found = list(map(_runner, vcpus_in_debugfs(vm)))
            if set(found) <= set(threads):
                return {thread: index for index, thread in enumerate(found)}
    return {}


def local_process(pid: int, threads: Mapping[int, int] | None = None) -> LocalProcess | None:
    with suppress(OSError):
        if line := os.fsdecode(kernel_file(f"/proc/{pid}/cmdline")):
            return LocalProcess(pid, tuple(line.removesuffix("\0").split("\0")), threads)
    return None


def qemu_process(threads: Mapping[int, int]) -> LocalProcess | None:
    """The QEMU on this machine that has these vCPU threads, if there is one."""
    process = local_process(min(threads), threads) if threads else None
    return process if process and process.is_qemu else None


class _QemusByUuid:
    """One walk through /proc serves all the domains of a host."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pids: dict[str, int] = {}
        self._walked_at = float("-inf")

    def _known(self, uuid: str) -> LocalProcess | None:
        process = local_process(self._pids[uuid]) if uuid in self._pids else None
        return process if process and uuid in process.argv else None

    def find(self, uuid: str) -> LocalProcess | None:
        asked_at = time.monotonic()
        with self._lock:
            if not self._known(uuid) and self._walked_at < asked_at:
                self._walked_at = time.monotonic()
                self._pids = {
                    value: process.pid
                    for process in map(local_process, psutil.pids())
                    if process and process.is_qemu
                    for option, value in pairwise(process.argv)
                    if option == "-uuid"
                }
            return self._known(uuid)


qemu_with_uuid = _QemusByUuid().find
