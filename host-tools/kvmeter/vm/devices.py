# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest's disks and network cards, and the QEMU options that make them."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

from kvmeter.errors import KvmeterError
from kvmeter.text import read_regular

# SATA is left out, because SeaBIOS 1.16.2 polls such a disk for 32 s before anything boots.
DISK_BUSES = ("virtio", "ide", "nvme")
IDE_DISKS = 4
NIC_MODELS = {
    "virtio": "virtio-net-pci",
    "e1000": "e1000",
    "e1000e": "e1000e",
    "rtl8139": "rtl8139",
}
_OTHER_FORMATS = (".qcow", ".qed", ".vdi", ".vhd", ".vhdx", ".vmdk")
_COMPRESSED = (".bz2", ".gz", ".xz", ".zip", ".zst")
# The magic, the version, the offset of the backing file's name, and the incompatible features.
# See QEMU's description of the format, in docs/interop.
_QCOW2_HEADER = struct.Struct(">4sIQ56xQ")
_QCOW2_MAGIC = b"QFI\xfb"
_QCOW2_EXTERNAL_DATA = 1 << 2


@dataclass(frozen=True)
class Disk:
    path: Path
    bus: str = "virtio"
    # Otherwise the guest's writes go to a temporary file.
    keeps_writes: bool = False

    @property
    def format(self) -> str:
        """The name decides, because a guest can write any header into a raw image."""
        return "qcow2" if self.path.suffix.lower() == ".qcow2" else "raw"

    def _fault(self, start: bytes) -> str | None:
        header = start.ljust(_QCOW2_HEADER.size, b"\0")
        magic, version, backing, features = _QCOW2_HEADER.unpack(header)
        names_a_file = backing or (version > 2 and features & _QCOW2_EXTERNAL_DATA)
        if not start:
            return "is empty"
        if self.path.suffix.lower() in _COMPRESSED:
            return "is compressed: unpack it"
        if self.path.suffix.lower() in _OTHER_FORMATS:
            return "is neither raw nor qcow2: change it with qemu-img convert -O qcow2"
        if self.format == "raw" and magic == _QCOW2_MAGIC:
            return "starts as qcow2 does: if that is its format, make its name end in .qcow2"
        if self.format == "qcow2" and magic != _QCOW2_MAGIC:
            return "is not in the qcow2 format: if it is raw, give its name another ending"
        if self.format == "qcow2" and names_a_file:
            return "keeps its data in another file: merge the two with qemu-img convert -O qcow2"
        if self.keeps_writes and not os.access(self.path, os.W_OK):
            return "cannot be written: drop --write-disk"
        return None

    def check(self) -> None:
        if fault := self._fault(read_regular(self.path, _QCOW2_HEADER.size, "the disk")):
            raise KvmeterError(f"the disk {self.path} {fault}")

    def options(self, name: str, file: str, ide_slot: int, boots: bool) -> list[str]:
        # Unlike file=, this never takes a name such as nbd:x for a protocol.
        source = f"file.driver=file,file.filename={file.replace(',', ',,')}"
        snapshot = "off" if self.keeps_writes else "on"
        device = {
            "virtio": "virtio-blk-pci",
            "ide": f"ide-hd,bus=ide.{ide_slot // 2},unit={ide_slot % 2}",
            "nvme": f"nvme,serial={name}",
        }[self.bus]
        return [
            *("-drive", f"if=none,id={name},format={self.format},snapshot={snapshot},{source}"),
            *("-device", f"{device},drive={name}{',bootindex=0' if boots else ''}"),
        ]


def nic_options(index: int, model: str) -> list[str]:
    """All cards share a hub inside QEMU that has no other port. They need no boot ROM."""
    return [
        *("-netdev", f"hubport,id=nic{index},hubid=0"),
        *("-device", f"{NIC_MODELS[model]},netdev=nic{index},romfile="),
    ]
