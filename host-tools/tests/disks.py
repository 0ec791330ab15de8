# SPDX-License-Identifier: GPL-2.0-or-later
"""A disk that boots, and counts its boots in its own first sector."""

import subprocess

_COUNT_AT = 0x100
_PROGRAM = (
    "31c0 8ed8 8ec0",  # Clear DS and ES.
    "fe06007d",  # Add one to the count, in the copy of this sector at 0x7c00.
    "b90100 b600 bb007c b80103 cd13",  # Have the firmware write that copy to the disk,
    "bb0080 b80102 cd13",  # and read the sector back to 0x8000.
    "a00081 e6f4 f4",  # Exit with the count that came back.
)


def boot_disk(path):
    sector = bytes.fromhex(" ".join(_PROGRAM)).ljust(510, b"\0") + b"\x55\xaa"
    path.write_bytes(sector.ljust(1 << 20, b"\0"))
    return path


def boots_of(path):
    return path.read_bytes()[_COUNT_AT]


def qemu_img(*arguments):
    subprocess.run(["qemu-img", *arguments], check=True, capture_output=True)
