# SPDX-License-Identifier: GPL-2.0-or-later
"""Find the programs, libraries and files that the system must supply, or name what is missing."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvmeter.errors import KvmeterError

_DATA_DIRECTORIES = (
    "/usr/share/seabios",
    "/usr/share/qemu",
    "/usr/share/bochs",
    "/usr/share/vgabios",
    "/usr/lib/ipxe/qemu",
    "/usr/lib/ISOLINUX",
    "/usr/lib/syslinux/modules/bios",
    "/usr/lib/syslinux/bios",
    "/usr/share/syslinux",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib64",
)


def _program(name: str) -> Path | None:
    found = shutil.which(name)
    return Path(found) if found else None


def _data(name: str) -> Path | None:
    paths = (Path(directory, name) for directory in _DATA_DIRECTORIES)
    return next((path for path in paths if path.is_file()), None)


def _library(name: str) -> Path | None:
    if not _program("pkg-config"):
        return None
    query = subprocess.run(["pkg-config", "--variable=libdir", name], capture_output=True)
    return None if query.returncode else Path(query.stdout.decode().strip())


@dataclass(frozen=True)
class Requirement:
    find: Callable[[str], Path | None]
    debian_package: str


_REQUIREMENTS = {
    "bc": Requirement(_program, "bc"),
    "bison": Requirement(_program, "bison"),
    "bochs": Requirement(_program, "bochs"),
    "busybox": Requirement(_program, "busybox-static"),
    "dpkg-deb": Requirement(_program, "dpkg"),
    "dpkg-shlibdeps": Requirement(_program, "dpkg-dev"),
    "dpkg-source": Requirement(_program, "dpkg-dev"),
    "flex": Requirement(_program, "flex"),
    "gcc": Requirement(_program, "build-essential"),
    "git": Requirement(_program, "git"),
    "lz4": Requirement(_program, "lz4"),
    "make": Requirement(_program, "build-essential"),
    "ninja": Requirement(_program, "ninja-build"),
    "pahole": Requirement(_program, "pahole"),
    "perl": Requirement(_program, "perl"),
    "pkg-config": Requirement(_program, "pkg-config"),
    "rsync": Requirement(_program, "rsync"),
    "xorriso": Requirement(_program, "xorriso"),
    "xz": Requirement(_program, "xz-utils"),
    "zstd": Requirement(_program, "zstd"),
    "glib-2.0": Requirement(_library, "libglib2.0-dev"),
    "libelf": Requirement(_library, "libelf-dev"),
    "zlib": Requirement(_library, "zlib1g-dev"),
    "BIOS-bochs-latest": Requirement(_data, "bochsbios"),
    "bios-256k.bin": Requirement(_data, "seabios"),
    "efi-virtio.rom": Requirement(_data, "ipxe-qemu"),
    "isolinux.bin": Requirement(_data, "isolinux"),
    "kvmvapic.bin": Requirement(_data, "qemu-system-data"),
    "ldlinux.c32": Requirement(_data, "syslinux-common"),
    "libbpf.so.1": Requirement(_data, "libbpf1"),
    "libgcc_s.so.1": Requirement(_data, "libgcc-s1"),
    "linuxboot_dma.bin": Requirement(_data, "qemu-system-data"),
    "multiboot_dma.bin": Requirement(_data, "qemu-system-data"),
    "vgabios.bin": Requirement(_data, "vgabios"),
}


def require(*names: str) -> dict[str, Path]:
    """Where each of the named things is. One error names all that are missing."""
    found = {name: _REQUIREMENTS[name].find(name) for name in names}
    if missing := [name for name, path in found.items() if path is None]:
        packages = sorted({_REQUIREMENTS[name].debian_package for name in missing})
        raise KvmeterError(
            f"this machine lacks {', '.join(missing)}: "
            f"install your distribution's packages (on Debian: {' '.join(packages)})"
        )
    return {name: path for name, path in found.items() if path}
