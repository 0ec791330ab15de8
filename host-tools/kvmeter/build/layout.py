# SPDX-License-Identifier: GPL-2.0-or-later
"""Prove that the patched headers move nothing that the unpatched kernel can reach.

Built-in code writes to `struct kvm_vcpu`, and modversions need not notice a change in it.
"""

import json
from pathlib import Path

from elftools.dwarf.die import DIE
from elftools.elf.elffile import ELFFile

from kvmeter.build.cache import empty_directory, write_changed
from kvmeter.build.kernel import Kernel
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError

# A field's offset and size in bits, by its path from the outermost structure.
Layout = dict[str, tuple[int, int]]

# The kernel proper reaches into a vCPU and its PMU. vfio and kvmgt are handed the other two.
_SHARED = ("kvm_vcpu", "kvm", "kvm_page_track_notifier_node")
_VARIABLES = "".join(f"struct {name} {name};\n" for name in _SHARED)
_PROBE = {
    "probe.c": f"#include <linux/kvm_host.h>\n{_VARIABLES}".encode(),
    "Kbuild": b"obj-m := probe.o\nccflags-y := -g\n",
}
_AGGREGATES = ("DW_TAG_structure_type", "DW_TAG_union_type")
_ALIASES = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type")


def _attribute(die: DIE, name: str) -> int:
    return int(die.attributes[name].value) if name in die.attributes else 0


def _name(die: DIE) -> str:
    return die.attributes["DW_AT_name"].value.decode() if "DW_AT_name" in die.attributes else ""


def _type(die: DIE) -> DIE:
    die = die.get_DIE_from_attribute("DW_AT_type")
    return _type(die) if die.tag in _ALIASES else die


def _collect(kind: DIE, path: str, offset: int, layout: Layout) -> None:
    if kind.tag not in _AGGREGATES:
        layout.setdefault(path, (offset, 8 * _attribute(kind, "DW_AT_byte_size")))
        return
    for member in kind.iter_children():
        if member.tag == "DW_TAG_member":
            bits = 8 * _attribute(member, "DW_AT_data_member_location")
            bits += _attribute(member, "DW_AT_data_bit_offset")
            _collect(_type(member), f"{path}.{_name(member)}".rstrip("."), offset + bits, layout)


def read_layout(probe: Path) -> tuple[Layout, dict[str, int]]:
    """Every field of the probe's variables, and the size of each variable in bytes."""
    layout: Layout = {}
    sizes = {}
    with probe.open("rb") as file:
        for unit in ELFFile(file).get_dwarf_info().iter_CUs():
            for die in unit.get_top_DIE().iter_children():
                if die.tag == "DW_TAG_variable" and _name(die) in _SHARED:
                    _collect(_type(die), _name(die), 0, layout)
                    sizes[_name(die)] = _attribute(_type(die), "DW_AT_byte_size")
    return layout, sizes


def moved_fields(stock: Layout, patched: Layout) -> list[str]:
    """Every field must stay, but for those of `struct kvm_vcpu` after the stock stats."""
    last = max(offset for path, (offset, _) in stock.items() if path.startswith("kvm_vcpu.stat."))
    return [
        path
        for path, place in stock.items()
        if (not path.startswith("kvm_vcpu.") or place[0] <= last) and patched.get(path) != place
    ]


def check_layout(step: Step, kernel: Kernel, patched_includes: str, out: Path) -> None:
    """Also leaves the size of a vCPU, stock and patched, in `out`/vcpu-bytes.json."""
    layouts, vcpu_bytes = {}, {}
    for name, arguments in (("stock", ()), ("patched", (patched_includes,))):
        directory = step.directory / f"layout-{name}"
        # Afresh, since make would not notice a header that the patches have begun to override.
        write_changed(empty_directory(directory), _PROBE)
        step.run(*kernel.make_external(directory), *arguments, "probe.o")
        layouts[name], sizes = read_layout(directory / "probe.o")
        vcpu_bytes[name] = sizes["kvm_vcpu"]
    if moved := moved_fields(layouts["stock"], layouts["patched"]):
        raise KvmeterError(
            f"the patches move {moved[0]} and {len(moved) - 1} more fields that the kernel "
            "can reach: add stats at the end of the stats, and state at the end of struct kvm_vcpu"
        )
    (out / "vcpu-bytes.json").write_text(json.dumps(vcpu_bytes))
