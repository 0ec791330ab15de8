# SPDX-License-Identifier: GPL-2.0-or-later
"""Keep a process that polls VMs for months from growing, and its polls linear in the VMs."""

import ctypes
import gc
from contextlib import suppress

_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def take_charge() -> None:
    """Call before any thread starts. From then on, only `release` frees cycles."""
    # Left to itself, the collector goes through one poll's objects again and again.
    gc.disable()
    gc.freeze()
    # glibc would give threads heaps of their own, and each would grow to fit the largest reply.
    with suppress(AttributeError):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def release() -> None:
    """Give back what the last poll has left."""
    gc.collect()
    with suppress(AttributeError):
        _LIBC.malloc_trim(0)
