# SPDX-License-Identifier: GPL-2.0-or-later
"""The BPF program in this machine's kernel. One copy of it serves all the VMs that we watch."""

import ctypes
import errno
import mmap
import os
import re
import struct
import weakref
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from importlib import resources
from pathlib import Path

from kvmeter.counters.reason_codes import Vendor
from kvmeter.counters.sources import libbpf
from kvmeter.counters.sources.bpf_records import Details, Record, config_for
from kvmeter.counters.tracers import NEEDS_ROOT, CannotTraceError

_RECORDS = 1 << 14
# The kernel's memory for details is taken at once, so it is in proportion to the machine.
_DETAILED_RECORDS = min(max(32 * (os.cpu_count() or 1), 1024) + 1, _RECORDS)
# The table of CPUs comes before the records.
_CPUS_BYTES = 8192 * 64
# The kernel's PID_MAX_LIMIT.
_THREADS = 1 << 22
DETAIL_PROGRAMS = (
    *("entry", "run_or_return", "task_switch", "halt_end"),
    *("port", "msr", "mmio", "doorbell"),
)
_BTF = Path("/sys/kernel/btf")
_FIRST_PID_NAMESPACE = 0xEFFFFFFC


def object_code(name: str = "exits") -> bytes:
    installed = resources.files("kvmeter.counters.sources") / "bpf_program" / f"{name}.o"
    if installed.is_file():
        return installed.read_bytes()
    from kvmeter.build.bpf_object import bpf_object

    return bpf_object(name).read_bytes()


def _vendor() -> Vendor:
    # Only the module that drives this processor stays loaded, but both may be built in.
    flags = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    for vendor, flag in ((Vendor.INTEL, "vmx"), (Vendor.AMD, "svm")):
        if flags and flag in flags[1].split():
            return vendor
    raise CannotTraceError("this machine's KVM runs on neither VT-x nor AMD-V")


def check_machine() -> None:
    with suppress(FileNotFoundError):
        if Path("/proc/self/ns/pid").stat().st_ino != _FIRST_PID_NAMESPACE:
            raise CannotTraceError("this container does not share the host's process ids")
    try:
        libbpf.library()
    except OSError:
        raise CannotTraceError("libbpf.so.1 is not installed (on Debian: libbpf1)") from None


def _way_of_reading() -> str:
    with suppress(OSError):
        if b"\0bpf_rdonly_cast\0" in (_BTF / "vmlinux").read_bytes():
            return "direct"
    return "probed"


def _refusal(error: OSError, verifier_log: str, vendor: Vendor) -> str:
    if error.errno == errno.EPERM:
        return NEEDS_ROOT
    if re.search(r"(unknown func|cannot use helper) bpf_probe_read", verifier_log):
        return "the kernel is locked down"
    if error.errno == errno.ENOSYS:
        return "the kernel has no BPF"
    if not (_BTF / f"kvm_{vendor}").exists():
        return f"the kernel has no BTF for kvm_{vendor}"
    lines = [line for line in verifier_log.splitlines() if not line.startswith("processed ")]
    return f"the kernel refused our BPF program ({lines[-1] if lines else error.strerror})"


class Program:
    """It is attached for as long as something refers to it. Callers take turns."""

    def __init__(self, detailed: bool) -> None:
        vendor = _vendor()
        check_machine()
        self.record_type = Details if detailed else Record
        self._stride = ctypes.sizeof(self.record_type)
        self._size = _DETAILED_RECORDS if detailed else _RECORDS
        # A record that was given up waits longest, in case its thread was still writing to it.
        self._free = deque(range(1, self._size))
        self._object = loaded = libbpf.BpfObject(object_code())
        on_exit = f"{vendor}_{_way_of_reading()}_{'details' if detailed else 'reasons'}"
        try:
            loaded.set_constants(bytes(config_for(vendor, detailed)))
            if detailed:
                loaded.set_entries("details", self._size)
                loaded.set_entries("threads", _THREADS // 4)
            loaded.attach([*(DETAIL_PROGRAMS if detailed else ()), on_exit])
            name, start = ("details", 0) if detailed else (".bss", _CPUS_BYTES)
            length = self._size * self._stride
            self._records = mmap.mmap(loaded.descriptor(name), length, offset=start)
        except OSError as error:
            loaded.close()
            raise CannotTraceError(_refusal(error, loaded.verifier_log, vendor)) from error
        weakref.finalize(self, loaded.close).atexit = False
        # The first word of each record. Clearing it makes the vCPU's next exit look itself up.
        self._ready = memoryview(self._records).cast("Q")[:: self._stride // 8]

    def _clear(self, number: int) -> None:
        struct.pack_into(f"{self._stride}x", self._records, number * self._stride)

    def watch(self, pid: int, vcpu_ids: Collection[int], numbers: dict[int, int]) -> None:
        """Give each vCPU a record unless it has one, and keep the record's number in `numbers`."""
        new = [vcpu_id for vcpu_id in vcpu_ids if vcpu_id not in numbers]
        if len(new) > len(self._free):
            raise CannotTraceError(f"it watches at most {self._size - 1:,} vCPUs on this machine")
        for vcpu_id in new:
            numbers[vcpu_id] = number = self._free.popleft()
            self._clear(number)
            self._object.store("watched", struct.pack("II", vcpu_id, pid), struct.pack("I", number))
        if new:
            # A new vCPU may have the kernel address of one that has gone, but still has a record.
            self._ready[:] = memoryview(bytes(8 * self._size)).cast("Q")
        # A vCPU that was unplugged and plugged in again has a new thread.
        for number in numbers.values():
            self._ready[number] = 0

    def forget(self, pid: int, numbers: dict[int, int]) -> None:
        for vcpu_id, number in numbers.items():
            self._object.delete("watched", struct.pack("II", vcpu_id, pid))
            self._clear(number)
            self._free.append(number)

    def read(self, number: int) -> Record:
        return self.record_type.from_buffer_copy(self._records, number * self._stride)
