# SPDX-License-Identifier: GPL-2.0-or-later
"""Join the user's terminal to one in a lab."""

import os
import select
import sys
import termios
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from kvmeter.errors import KvmeterError
from kvmeter.hosts.lab import Lab

# The first terminal that a lab opens.
_TERMINAL = "/dev/pts/0"
# Ctrl-C belongs to the lab, so a lab that has hung needs another way out.
ESCAPE_NAME, _ESCAPE = "Ctrl-]", b"\x1d"


@contextmanager
def _raw(terminal: int) -> Iterator[None]:
    """Every key goes to the lab, whose own terminal echoes it or turns it into a signal."""
    before = termios.tcgetattr(terminal)
    tty.setraw(terminal, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSADRAIN, before)


def _show(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _size() -> tuple[str, str]:
    columns, rows = os.get_terminal_size(0)
    return str(rows), str(columns)


def interact(lab: Lab, argv: Sequence[str], cwd: PurePosixPath) -> int:
    """Run a program on a terminal until it exits, and return its status."""
    size = _size()
    term = f"TERM={os.environ.get('TERM', 'vt100')}"
    command = ["env", term, "agent", "--terminal", *size, *argv]
    with _raw(0), lab.converse(command, cwd) as (keyboard, process):
        keyboard.setblocking(False)
        typed = bytearray()
        while (status := process.pump(_show, _show, 0.02)) is None:
            if select.select([0], [], [], 0)[0]:
                keys = os.read(0, 1 << 16)
                if not keys or _ESCAPE in keys:
                    raise KvmeterError("the lab was stopped from the keyboard")
                typed += keys
            # The lab may be behind with a long paste, or the program may have just exited.
            with suppress(BlockingIOError, ConnectionError):
                del typed[: keyboard.send(typed)]
            if size != (size := _size()):
                lab.dispatch("stty", "-F", _TERMINAL, "rows", size[0], "cols", size[1])
            # Whoever is working on the kernel wants to see its warnings, and to carry on.
            _show(lab.take_kernel_messages().replace(b"\n", b"\r\n"))
    return status
