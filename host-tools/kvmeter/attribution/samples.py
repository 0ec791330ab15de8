# SPDX-License-Identifier: GPL-2.0-or-later
"""The samples that the patched KVM takes of a guest's state at its exits."""

import random
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

# struct kvmeter_sample, without its time, CR3 and period.
_RECORD = struct.Struct("<8xQQQ8x4xIHBB20s16s936s")
SAMPLE_BYTES = _RECORD.size
_L2 = 1
# This many give a share within 1.6 points, 997 times in 1,000.
_MOST_AT_ONE_PLACE = 8192
_MOST_IN_ALL = 65536

# The reason, and the address of the instruction.
Place = tuple[str, int]


class Sample(NamedTuple):
    address: int
    stack_pointer: int
    frame_pointer: int
    # From the stack pointer upwards, as far as KVM could read it.
    stack: bytes
    is_user: bool
    l2: bool
    process: str | None


@dataclass
class Reservoir:
    """An even choice of the samples of one place."""

    seen: int = 0
    kept: list[Sample] = field(default_factory=list)


class Samples:
    """Takes KVM's records, and keeps a bounded number of them."""

    def __init__(self) -> None:
        self.places: dict[Place, Reservoir] = {}
        self.fed_bytes = 0
        self.has_lost = False
        self._room = _MOST_IN_ALL
        self._rest = b""

    def feed(self, chunk: bytes) -> None:
        self.fed_bytes += len(chunk)
        data = self._rest + chunk
        whole = len(data) - len(data) % SAMPLE_BYTES
        self._rest = data[whole:]
        for fields in _RECORD.iter_unpack(data[:whole]):
            rip, rsp, rbp, lost, size, cpl, flags, reason, name, stack = fields
            self.has_lost |= lost > 0
            process = _text(name) or None
            sample = Sample(rip, rsp, rbp, stack[:size], cpl == 3, bool(flags & _L2), process)
            self._keep((_text(reason), rip), sample)

    def _keep(self, place: Place, sample: Sample) -> None:
        if place not in self.places and not self._room:
            return
        reservoir = self.places.setdefault(place, Reservoir())
        reservoir.seen += 1
        if self._room and len(reservoir.kept) < _MOST_AT_ONE_PLACE:
            reservoir.kept.append(sample)
            self._room -= 1
        elif (slot := random.randrange(reservoir.seen)) < len(reservoir.kept):
            reservoir.kept[slot] = sample


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode(errors="replace")
