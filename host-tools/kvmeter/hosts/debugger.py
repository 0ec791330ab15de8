# SPDX-License-Identifier: GPL-2.0-or-later
"""Let gdb debug a lab's kernel, through the stub in the QEMU that emulates the lab."""

import re
import socket
from collections.abc import Iterable
from pathlib import Path

from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Host
from kvmeter.hosts.lab_image import LabSpec

# Whoever reaches the stub controls the emulator, so only this machine may.
ADDRESS = "127.0.0.1"
_ANSWER_SECONDS = 60
# The kernel frees these after loading, and another module may then lie at their addresses.
_FREED = (".init", ".symtab", ".strtab")


def check_port(port: int) -> None:
    try:
        socket.create_server((ADDRESS, port)).close()
    except OSError:
        raise KvmeterError(
            f"--gdb {port}: that port is in use or not allowed; choose another"
        ) from None


def _quoted(path: Path) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", str(path.absolute())) + '"'


def _add_symbols(lab: Host, module: Path) -> str:
    directory = f"/sys/module/{module.stem.replace('-', '_')}/sections"
    listing = lab.output("grep", "-r", "0x", directory)
    sections = dict(re.findall(r"/([^/:]+):(0x[0-9a-f]+)$", listing, re.M))
    places = (f"-s {name} {at}" for name, at in sections.items() if not name.startswith(_FREED))
    return f"add-symbol-file {_quoted(module)} {' '.join(places)}"


def gdb_script(lab: Host, spec: LabSpec, modules: Iterable[Path]) -> str:
    """The commands that load the symbols of the kernel and of these loaded modules, and attach."""
    lines = [
        "set architecture i386:x86-64",
        *([f"file {_quoted(spec.vmlinux)}"] if spec.vmlinux else []),
        *(f"with confirm off -- {_add_symbols(lab, module)}" for module in modules),
        f"target remote {ADDRESS}:{spec.gdb_port}",
    ]
    return "\n".join(lines) + "\n"


def pause(port: int) -> None:
    """QEMU stops for a debugger that connects, and stays stopped if that leaves unannounced."""
    with socket.create_connection((ADDRESS, port), _ANSWER_SECONDS) as stub:
        # Its answer to "why have you stopped?" tells us that it has.
        stub.sendall(b"$?#3f")
        while (answer := stub.recv(256)) and b"#" not in answer:
            pass
