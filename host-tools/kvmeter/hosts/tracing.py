# SPDX-License-Identifier: GPL-2.0-or-later
"""Have a lab's emulator log each instruction that runs between two marks of a bare guest.

The marks are trace_begin() and trace_end() in guest-tests/bare/lib/start.S. The emulator stops
at each, so the lab's own kernel takes no part in this, and its clock does not notice.
"""

import re
import resource
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LOG = "trace"
_STUB = "tracer"
# Where the RET of each mark is. The first page of a Linux program at 0x400000 holds no code.
_BEGIN, _END = 0x400013, 0x400017
_MOST_STRETCHES = 1000
# A kernel that hangs between the marks would otherwise fill the disk.
_MOST_BYTES = 1 << 30

# Bochs stops at each XCHG %BX, %BX, takes the next commands, and traces to its standard output.
BOCHS_SETTING = "magic_break: enabled=1\n"
BOCHS_COMMANDS = "c\ntrace on\nc\ntrace off\n" * _MOST_STRETCHES
_BOCHS_STEP = re.compile(r"\(0\)\.\[\d+\] \[\w+\] \w+:(\w+) .* ; (\w+)$")

TCG_OPTIONS = ("-gdb", f"unix:{_STUB},server=on,wait=off", "-D", LOG)
_TCG_STEP = re.compile(r"Trace \d+: \w+ \[\w+/(\w+)/")


class Step(NamedTuple):
    address: int
    # Empty if the emulator did not show it.
    code: bytes


Stretch = list[Step]


def _bochs_steps(lines: Iterable[str]) -> Iterator[Step]:
    for line in lines:
        if step := _BOCHS_STEP.match(line):
            yield Step(int(step[1], 16), bytes.fromhex(step[2]))


def _tcg_steps(lines: Iterable[str]) -> list[Step]:
    """TCG shows an instruction's bytes when it translates it, and its address when it runs it."""
    steps: list[Step] = []
    code: dict[int, bytes] = {}
    translated = 0
    for line in lines:
        if step := _TCG_STEP.match(line):
            address = int(step[1], 16)
            steps.append(Step(address, code.get(address, b"")))
        elif line.startswith("0x"):
            translated = int(line.partition(":")[0], 16)
        elif line.startswith("OBJD-T: "):
            code[translated] = bytes.fromhex(line.removeprefix("OBJD-T: "))
        elif line.startswith(("Stopped execution", "cpu_io_recompile")):
            # The last instruction did not run after all, and will be logged again.
            del steps[-1:]
    return steps


def read_stretches(emulator: str, log: Iterable[str]) -> list[Stretch]:
    stretches: list[Stretch] = []
    for step in _bochs_steps(log) if emulator == "bochs" else _tcg_steps(log):
        if step.address == _BEGIN:
            stretches.append([])
        elif stretches:
            stretches[-1].append(step)
    return stretches


class _GdbStub:
    """As much of GDB's remote protocol as it takes to stop at an address."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = b""

    def _answer(self) -> bytes:
        while not (packet := re.search(rb"\$([^#]*)#..", self._received)):
            if not (data := self._connection.recv(4096)):
                raise ConnectionResetError
            self._received += data
        self._received = self._received[packet.end() :]
        self._connection.sendall(b"+")
        return packet[1]

    def ask(self, command: str) -> bytes:
        self._connection.sendall(f"${command}#{sum(command.encode()) % 256:02x}".encode())
        return self._answer()

    def monitor(self, *commands: str) -> None:
        for command in commands:
            answer = self.ask(f"qRcmd,{command.encode().hex()}")
            while answer != b"OK":
                answer = self._answer()

    def run_to(self, address: int) -> None:
        self.ask(f"Z1,{address:x},1")
        self.ask("c")
        self.ask(f"z1,{address:x},1")


def _switch_tcg_log(connection: socket.socket) -> None:
    stub = _GdbStub(connection)
    # QEMU has stopped the machine, as for any debugger that connects. This ends with the lab.
    with connection, suppress(OSError):
        while True:
            stub.run_to(_BEGIN)
            stub.monitor("one-insn-per-tb on", "log exec,nochain,in_asm")
            stub.run_to(_END)
            stub.monitor("log none", "one-insn-per-tb off")


def start_tracing(emulator: str, pid: int, directory: Path) -> Callable[[], list[Stretch]]:
    """For a lab that has booted. Returns a function that reads what has been traced so far."""
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (_MOST_BYTES, _MOST_BYTES))
    if emulator != "bochs":
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(directory / _STUB))
        threading.Thread(target=_switch_tcg_log, args=(connection,), daemon=True).start()

    def read() -> list[Stretch]:
        with (directory / LOG).open(errors="replace") as log:
            return read_stretches(emulator, log)

    return read
