# SPDX-License-Identifier: GPL-2.0-or-later
"""Tell whether QEMU can boot a file, before a lab is booted to find out."""

import struct
from pathlib import Path

from kvmeter.build.distribution.debian_guest import debian_root
from kvmeter.build.distribution.debian_kernel import debian_kernel
from kvmeter.build.stack import GUEST_LINUX, Stack
from kvmeter.errors import KvmeterError, unknown_name
from kvmeter.text import read_regular

_MULTIBOOT_MAGIC = 0x1BADB002
_MULTIBOOT_SEARCH = 8192
_MULTIBOOT_HAS_ADDRESSES = 1 << 16


def _multiboot_flags(start: bytes) -> int | None:
    for offset in range(0, len(start) - 11, 4):
        magic, flags, checksum = struct.unpack_from("<III", start, offset)
        if magic == _MULTIBOOT_MAGIC and (magic + flags + checksum) % 2**32 == 0:
            return int(flags)
    return None


def image_kind(path: Path) -> str:
    """linux or multiboot."""
    start = read_regular(path, _MULTIBOOT_SEARCH, "the image")
    if start[0x202:0x206] == b"HdrS":
        return "linux"
    flags = _multiboot_flags(start)
    if flags is None:
        raise KvmeterError(f"{path} is neither a Multiboot image nor a bzImage")
    if start.startswith(b"\x7fELF\x02") and not flags & _MULTIBOOT_HAS_ADDRESSES:
        raise KvmeterError(
            f"{path} is a 64-bit ELF file, which QEMU cannot load: "
            "use the .flat file, or convert it with objcopy -O elf32-i386"
        )
    return "multiboot"


def own_guest(stack: Stack, name: str) -> tuple[Path, Path | None]:
    """The image and the initrd of one of kvmeter's guests."""
    if name == "linux":
        return stack.kernel.image, stack.linux_initrd
    if name == "debian":
        kernel = debian_kernel(GUEST_LINUX)
        return kernel.image, debian_root(stack, kernel).cached()
    images = {path.stem: path for path in sorted(stack.bare_guests.glob("*.flat"))}
    if name not in images:
        known = ("linux", "debian", *images)
        raise unknown_name("guest", f"@{name}", [f"@{each}" for each in known])
    return images[name], None
