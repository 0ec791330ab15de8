# SPDX-License-Identifier: GPL-2.0-or-later
"""Compile the BPF programs. The wheel's build runs this too, so it needs no other package."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kvmeter.build.cache import content_key, product, read_tree
from kvmeter.errors import KvmeterError

# Where an installed kvmeter has each program.
PLACES = {name: f"kvmeter/counters/sources/bpf_program/{name}.o" for name in ("exits", "code")}
_INSTALLED = Path(__file__).parents[2] / PLACES["exits"]
_OPTIONS = (
    *("-target", "bpfel-freestanding", "-mcpu=v3", "-std=gnu11", "-O2", "-Wall", "-Werror"),
    # BTF comes with the debugging information, which should not name the machine that built it.
    *("-g", "-fno-unwind-tables", "-fdebug-compilation-dir=."),
)


def compile_to(target: Path) -> None:
    """From the source file of the same name."""
    if not importlib.util.find_spec("ziglang"):
        raise KvmeterError("this checkout has no compiler for BPF: run pip install ziglang")
    source = target.with_suffix(".c").name
    with tempfile.TemporaryDirectory() as cache:
        result = subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", *_OPTIONS, "-c", source, "-o", target],
            cwd=_INSTALLED.parent,
            env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache},
            capture_output=True,
            text=True,
        )
    if result.returncode:
        raise KvmeterError("the BPF program does not compile", result.stderr)


def bpf_object(name: str = "exits") -> Path:
    """The installed one, or in a checkout one that is compiled from the source as it is now."""
    if (installed := _INSTALLED.with_stem(name)).exists():
        return installed
    key = content_key(read_tree(installed.parent), name, *_OPTIONS)
    return product("bpf", key, lambda out: compile_to(out / installed.name)) / installed.name
