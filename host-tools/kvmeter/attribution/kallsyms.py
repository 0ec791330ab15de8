# SPDX-License-Identifier: GPL-2.0-or-later
"""Have drgn decode a kernel's table of symbols.

A guest could shape the table to crash drgn, or to keep it busy. So drgn runs in a process of its
own, which has limits, holds a copy of only that table, and is not root.
"""

import importlib.util
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress

from kvmeter.attribution.memory import UnreadableError
from kvmeter.attribution.symbol_files import listed_symbols
from kvmeter.attribution.symbols import LONGEST_NAME, Symbol

# It takes about a second, but in a lab a hundred times as long.
_CPU_SECONDS = 120
_WAIT_SECONDS = 600
_MEMORY_BYTES = 1 << 30
# Debian's kernel has a sixth of this, in 7 MB.
_MOST_SYMBOLS = 1_000_000
_LONGEST_LIST = 64 << 20
_NOBODY = 65534
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _decode; _decode()"


def require_drgn() -> None:
    if not importlib.util.find_spec("drgn"):
        raise UnreadableError("drgn is not installed (it comes with kvmeter[guest-memory])")


def decode_kallsyms(vmcoreinfo: str, address: int, content: bytes) -> Iterator[Symbol]:
    """`content` is the memory at `address`, and holds all the parts of the table."""
    require_drgn()
    argv = [sys.executable, "-I", "-c", _PROGRAM, vmcoreinfo, str(address), *sys.path]
    try:
        done = subprocess.run(
            argv, input=content, capture_output=True, timeout=_WAIT_SECONDS, check=True
        )
    except subprocess.SubprocessError as error:
        lines = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
        cause = lines[-1][:120] if lines else "it crashed or took too long"
        raise UnreadableError(f"drgn cannot decode its symbols ({cause})") from None
    return listed_symbols("drgn", done.stdout.decode())


def _decode() -> None:
    import drgn
    from drgn.helpers.linux.kallsyms import load_vmlinux_kallsyms

    vmcoreinfo, start, content = sys.argv[1], int(sys.argv[2]), sys.stdin.buffer.read()
    for limit, most in (
        (resource.RLIMIT_AS, _MEMORY_BYTES),
        (resource.RLIMIT_CPU, _CPU_SECONDS),
        (resource.RLIMIT_CORE, 0),
    ):
        # It may be lower already.
        with suppress(ValueError):
            resource.setrlimit(limit, (most, most))
    # We may not be root, or be so only in a namespace that has no other user.
    with suppress(OSError):
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)

    def read(address: int, size: int, offset: int, is_physical: bool) -> bytes:
        return content[offset : offset + size]

    program = drgn.Program(drgn.Platform(drgn.Architecture.X86_64))
    program.set_linux_kernel_custom(vmcoreinfo, False)
    program.add_memory_segment(start, len(content), read)
    program.register_symbol_finder("kallsyms", load_vmlinux_kallsyms(program), enable_index=0)
    symbols = program.symbols()
    lines = "".join(
        f"{s.address:016x} {'t' if s.kind is not drgn.SymbolKind.OBJECT else 'd'} "
        f"{ascii(s.name[:LONGEST_NAME].strip() or '?')[1:-1]}\n"
        for s in symbols[:_MOST_SYMBOLS]
    )
    if len(symbols) > _MOST_SYMBOLS or len(lines) > _LONGEST_LIST:
        sys.exit("there are more than any real kernel has")
    sys.stdout.write(lines)
