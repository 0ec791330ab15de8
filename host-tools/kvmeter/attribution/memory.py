# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest's memory, read through its VMM's process. Nothing here stops the guest or writes."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline

PAGE = 4096
SEARCH_SECONDS = 60
_GIB = 1 << 30
# Where each VMM ends the memory below 4 GiB, to leave room for devices.
_HOLES = tuple(int(gib * _GIB) for gib in (3.5, 3, 2, 2.75, 3.25))
_SMALLEST_BLOCK = 32 << 20
_MOST_BLOCKS = 8
_PAGES_AT_ONCE = 16384


class UnreadableError(KvmeterError):
    """The message is a clause, such as "reading its memory takes root"."""


class VmmMemory(Protocol):
    """The address space of the process that runs a guest."""

    def maps(self) -> str:
        """As in /proc/PID/maps."""

    def read(self, address: int, size: int) -> bytes: ...

    def pages_starting_with(self, prefix: bytes, block: range) -> Iterator[int]:
        """Only resident pages are looked at, so that a search makes the VM no larger."""


@dataclass(frozen=True)
class LocalMemory:
    pid: int

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        try:
            with Path(f"/proc/{self.pid}/{name}").open("rb", buffering=0) as file:
                yield file
        except PermissionError:
            raise UnreadableError("reading its memory takes root") from None
        except OSError as error:
            raise UnreadableError(f"its memory cannot be read ({error.strerror})") from None

    def maps(self) -> str:
        with self._open("maps") as file:
            return file.read().decode(errors="replace")

    def read(self, address: int, size: int) -> bytes:
        with self._open("mem") as memory:
            return os.pread(memory.fileno(), size, address)

    def _resident(self, pages: range) -> Sequence[int]:
        with self._open("pagemap") as pagemap:
            entries = os.pread(pagemap.fileno(), 8 * len(pages), pages.start // PAGE * 8)
        # The top bit of each entry says that its page is present.
        return [pages[found.start()] for found in re.finditer(rb"[\x80-\xff]", entries[7::8])]

    def pages_starting_with(self, prefix: bytes, block: range) -> Iterator[int]:
        deadline = Deadline(SEARCH_SECONDS)
        for start in block[:: _PAGES_AT_ONCE * PAGE]:
            if deadline.passed:
                raise UnreadableError(f"no Linux was found in its memory in {SEARCH_SECONDS} s")
            pages = self._resident(range(start, block.stop, PAGE)[:_PAGES_AT_ONCE])
            with self._open("mem") as memory:
                found = [at for at in pages if os.pread(memory.fileno(), len(prefix), at) == prefix]
            yield from found


@dataclass(frozen=True)
class PhysicalMemory:
    vmm: VmmMemory
    # The VMM's addresses, in the order in which the guest sees them.
    blocks: tuple[range, ...]
    # What does not fit below this physical address goes on at 4 GiB.
    hole: int

    def read(self, address: int, size: int) -> bytes:
        offset = address if address < self.hole else address - (4 * _GIB - self.hole)
        if not self.hole <= address < 4 * _GIB:
            for block in self.blocks:
                is_here = 0 <= offset <= len(block) - size
                if is_here and len(content := self.vmm.read(block.start + offset, size)) == size:
                    return content
                offset -= len(block)
        raise UnreadableError(f"it has no memory at {address:#x}")


def ram_blocks(vmm: VmmMemory) -> list[range]:
    """The mappings that may be the guest's memory, the largest first."""
    # A device's memory may change when it is read.
    mappings = re.findall(r"^(\w+)-(\w+) rw.. \S+ \S+ \d+ *(.*)", vmm.maps(), re.M)
    blocks = [
        range(int(start, 16), int(end, 16))
        for start, end, name in mappings
        if not re.match(r"/dev/(?!shm|hugepages|zero)|anon_inode:|/sys/|\[heap", name)
    ]
    large = [block for block in blocks if len(block) >= _SMALLEST_BLOCK]
    return sorted(large, key=len, reverse=True)[:_MOST_BLOCKS]


def layouts(vmm: VmmMemory, blocks: Sequence[range]) -> Iterator[PhysicalMemory]:
    """Each way in which a VMM is known to lay out such blocks. The guest's own data must choose."""
    for count in range(1, len(blocks) + 1):
        upwards = tuple(sorted(blocks[:count], key=lambda block: block.start))
        for order in dict.fromkeys((upwards[::-1], upwards)):
            for hole in _HOLES:
                if hole == _HOLES[0] or hole < sum(map(len, order)):
                    yield PhysicalMemory(vmm, order, hole)
