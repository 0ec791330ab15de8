# SPDX-License-Identifier: GPL-2.0-or-later
"""Turn a tracer's sums for each guest address into rows, with the privilege level of each.

KVM's tracepoint does not tell that level, so it is inferred from the reason and the address.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvmeter.counters.code import UPPER_HALF, CodeRow, Mode, sum_rows

# In user mode, these instructions fault before they can exit.
_PRIVILEGED = {
    *("hlt", "msr_read", "msr_write", "invlpg", "invpcid", "invd", "wbinvd"),
    *(f"cr{number}_{way}" for number in (0, 3, 4, 8) for way in ("read", "write")),
}


class Site(NamedTuple):
    reason: str
    # None stands for all the addresses that were not kept apart.
    address: int | None
    l2: bool = False
    # Whether its vCPU had yet to run a 64-bit kernel, so that it may be firmware or a loader.
    before_kernel: bool = False


def _mode(site: Site, has_kernel: bool) -> Mode | None:
    if site.reason in _PRIVILEGED or (site.address or 0) >= UPPER_HALF:
        return Mode.KERNEL
    if site.address is None or site.before_kernel:
        return None
    return Mode.USER if site.address >> 32 or (has_kernel and not site.l2) else None


def rows_of(sums: Mapping[Site, Sequence[int]]) -> tuple[CodeRow, ...]:
    """`sums` has a count and a time for each site."""
    has_kernel = any((site.address or 0) >= UPPER_HALF for site in sums)
    return sum_rows(
        CodeRow(site.reason, _mode(site, has_kernel), site.address, count, max(ns, 0), l2=site.l2)
        for site, (count, ns) in sums.items()
        if count > 0
    )
