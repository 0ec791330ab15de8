# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest with Debian's own kernel, which has the drivers that ours leaves out."""

from pathlib import Path

from kvmeter.build.cache import content_key, product, write_changed
from kvmeter.build.distribution.debian_kernel import DebianKernel
from kvmeter.build.initramfs import Initramfs
from kvmeter.build.stack import Stack
from kvmeter.build.steps import Step

_MODULES = (
    *("virtio_blk", "ata_piix", "sd_mod", "nvme"),
    *("virtio_net", "e1000", "e1000e", "8139cp"),
    # ext4 asks for its checksum only when it mounts a disk.
    *("ext4", "crc32c_generic"),
)


def debian_root(stack: Stack, kernel: DebianKernel) -> Initramfs:
    """The root of our Linux guest, with modules that its init loads for the devices it finds."""

    def index(out: Path) -> None:
        files = {place: path.read_bytes() for place, path in kernel.modules(*_MODULES).items()}
        write_changed(out / "lib/modules" / kernel.release, files)
        Step("Indexing Debian's modules", out).run("busybox", "depmod", "-b", out, kernel.release)

    root = stack.linux_root()
    key = content_key(kernel.release, kernel.version, *_MODULES)
    root.add("lib/modules", product("debian-drivers", key, index) / "lib/modules")
    return root
