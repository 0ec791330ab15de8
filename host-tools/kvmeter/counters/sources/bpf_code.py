# SPDX-License-Identifier: GPL-2.0-or-later
"""Count a VM's exits by guest address in the kernel, with bpf_program/code.c."""

import errno
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvmeter.counters.code import Code
from kvmeter.counters.reason_codes import Vendor, reason_of_code
from kvmeter.counters.sources.bpf_loader import check_machine, object_code
from kvmeter.counters.sources.code_sites import Site, rows_of
from kvmeter.counters.sources.libbpf import BpfObject
from kvmeter.counters.tracers import NEEDS_ROOT, NO_TRACEPOINTS, CannotTraceError
from kvmeter.errors import KvmeterError

EVENT_FORMAT = "/sys/kernel/tracing/events/kvm/kvm_exit/format"
# Where the program expects each field of that event.
_OFFSETS = {"exit_reason": 8, "guest_rip": 16, "isa": 24, "info1": 32, "intr_info": 48}
# A struct site, and then its struct sums.
ENTRY = struct.Struct("<QIHHqq")
_TABLES = ("first_sites", "later_sites", "totals")
_INTEL, _TOTAL, _EARLY, _L2 = 1, 2, 4, 8


def check_event(description: str) -> None:
    """`description` is the text of EVENT_FORMAT."""
    found = {name: int(at) for name, at in re.findall(r"(\w+);\s*offset:(\d+);", description)}
    if not _OFFSETS.items() <= found.items():
        raise CannotTraceError("this kernel's kvm_exit tracepoint has a layout that we do not know")


def process_id(status: str) -> int:
    """From the /proc/ID/status of any of its threads."""
    return int(re.findall(r"^Tgid:\s*(\d+)", status, re.M)[0])


def code_from(entries: bytes, since_boot: bool) -> Code:
    """`entries` are those of all the program's tables."""
    sums: defaultdict[Site, list[int]] = defaultdict(lambda: [0, 0])

    def add(site: Site, count: int, ns: int) -> None:
        sums[site] = [sums[site][0] + count, sums[site][1] + ns]

    for address, code, detail, flags, count, ns in ENTRY.iter_unpack(entries):
        vendor = Vendor.INTEL if flags & _INTEL else Vendor.AMD
        rest = Site(reason_of_code(vendor, code, detail, detail), None)
        if flags & _TOTAL:
            add(rest, count, ns)
        elif count > 0:
            is_early = since_boot and bool(flags & _EARLY)
            add(Site(rest.reason, address, bool(flags & _L2), is_early), count, ns)
            add(rest, -count, -ns)
    return Code(rows_of(sums))


def _obstacle(error: OSError) -> str:
    if error.errno in (errno.EPERM, errno.EACCES):
        return NEEDS_ROOT
    if error.errno == errno.ENOENT:
        return NO_TRACEPOINTS
    return f"the kernel refused our BPF program ({error.strerror})"


class CodeCounter:
    def __init__(self, program: BpfObject, process: int) -> None:
        self._program, self._process = program, process

    def count_during(self, action: Callable[[], object]) -> None:
        self._program.store("watched", bytes(4), struct.pack("I", self._process))
        action()
        self._program.store("watched", bytes(4), bytes(4))

    def code(self) -> Code:
        """This takes a while, so call it after whatever ends the interval."""
        return code_from(b"".join(map(self._program.entries, _TABLES)), since_boot=False)


@contextmanager
def code_counter(thread: int) -> Iterator[CodeCounter]:
    """For the process that has this thread."""
    check_machine()
    try:
        process = process_id(Path(f"/proc/{thread}/status").read_text(errors="replace"))
    except OSError:
        raise KvmeterError("the VM has stopped") from None
    with BpfObject(object_code("code")) as program:
        try:
            check_event(Path(EVENT_FORMAT).read_text())
            program.attach(program.programs())
        except OSError as error:
            raise CannotTraceError(_obstacle(error)) from error
        yield CodeCounter(program, process)
