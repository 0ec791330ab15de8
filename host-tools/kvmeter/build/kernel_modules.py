# SPDX-License-Identifier: GPL-2.0-or-later
"""Find and read a kernel's modules, in its build tree or where they are installed."""

import gzip
import lzma
import re
import subprocess
import zlib
from collections.abc import Iterable
from pathlib import Path

from kvmeter.build.requirements import require
from kvmeter.errors import KvmeterError

MODULES = ("kvm.ko", "kvm-intel.ko", "kvm-amd.ko")
_FILE_NAME = re.compile(r"(.+\.ko)(\.gz|\.xz|\.zst)?")


def read_module(path: Path) -> bytes:
    try:
        if path.suffix == ".zst":
            argv = (require("zstd")["zstd"], "--decompress", "--stdout", path.absolute())
            return subprocess.run(argv, capture_output=True, check=True).stdout
        content = path.read_bytes()
        if path.suffix == ".xz":
            return lzma.decompress(content)
        return gzip.decompress(content) if path.suffix == ".gz" else content
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error, subprocess.SubprocessError):
        raise KvmeterError(f"{path} is damaged: it cannot be decompressed") from None


def module_info(path: Path, field: str) -> list[str]:
    """Each value of a field, as modinfo -F prints them."""
    found = re.findall(rb"(?<=\0)%s=([^\0]*)" % field.encode(), read_module(path))
    return [value.decode(errors="replace") for value in found]


class ModuleDirectory:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # As for depmod, a module below updates/ replaces the kernel's own.
        paths = sorted(directory.rglob("*.ko*"), key=lambda path: ("updates" in path.parts, path))
        # Each module's file, by the name that it has when it is not compressed.
        self.files = {m[1]: path for path in paths if (m := _FILE_NAME.fullmatch(path.name))}

    def with_dependencies(self, names: Iterable[str]) -> dict[str, Path]:
        """These and all that they need, in an order in which they load."""
        ordered: dict[str, Path] = {}
        for name in names:
            if name not in self.files:
                raise KvmeterError(f"{self.directory} has no {name}, which a lab needs")
            needs = ",".join(module_info(self.files[name], "depends")).split(",")
            ordered |= self.with_dependencies(f"{need}.ko" for need in needs if need)
            ordered[name] = self.files[name]
        return ordered
