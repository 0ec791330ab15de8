# SPDX-License-Identifier: GPL-2.0-or-later
"""The versions (CRCs) of what kvm.ko exports, by which the kernel pairs it with other modules.

A longer `struct kvm_vcpu` changes about half of them. That is wanted: it keeps out the stock
kvm-intel and kvm-amd, which embed that structure.
"""

import re
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from kvmeter.build.distribution.headers import Headers
from kvmeter.build.sources import LINUX
from kvmeter.errors import KvmeterError
from kvmeter.progress import log

# All that kvmgt links to. vfio finds its two symbols by name alone.
_KVMGT_INTERFACE = "arch/x86/include/asm/kvm_page_track.h"
_CRC_BYTES = 4


def _stock_versions(headers: Headers) -> dict[str, int]:
    rows = map(str.split, (headers.directory / "Module.symvers").read_text().splitlines())
    return {name: int(crc, 16) for crc, name, module, *_ in rows if module == "arch/x86/kvm/kvm"}


def _versions_in(module: Path) -> dict[str, int]:
    versions = {}
    with module.open("rb") as file:
        elf = ELFFile(file)
        table = elf.get_section_by_name(".symtab")
        assert isinstance(table, SymbolTableSection)
        for symbol in table.iter_symbols():
            if symbol.name.startswith("__crc_"):
                crc = elf.get_section(symbol["st_shndx"]).data()[symbol["st_value"] :][:_CRC_BYTES]
                versions[symbol.name.removeprefix("__crc_")] = int.from_bytes(crc, "little")
    return versions


def changed_exports(kvm: Path, headers: Headers) -> list[str]:
    """A module that was built for the stock KVM does not load if it links to one of these."""
    if "CONFIG_MODVERSIONS" not in headers.config:
        return []
    stock, ours = _stock_versions(headers), _versions_in(kvm)
    if lost := sorted(stock.keys() - ours.keys()):
        raise KvmeterError(
            f"the KVM of {headers.release} exports {lost[0]}, and the one built for it does not: "
            f"give the source that it was built from with {LINUX.option}"
        )
    return sorted(name for name, crc in stock.items() if ours[name] != crc)


def warn_of_other_modules(changed: list[str], headers: Headers) -> None:
    if "CONFIG_MODVERSIONS" not in headers.config:
        log.warning(
            "%s has no symbol versions: never load its own kvm-intel or kvm-amd on the patched kvm",
            headers.release,
        )
    elif "CONFIG_DRM_I915_GVT_KVMGT" in headers.config:
        declarations = (headers.common / _KVMGT_INTERFACE).read_text(errors="replace")
        if used := sorted(set(changed).intersection(re.findall(r"(\w+)\(", declarations))):
            log.warning("kvmgt will not load on the patched kvm: %s has a new version", used[0])
