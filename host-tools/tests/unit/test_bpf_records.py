# SPDX-License-Identifier: GPL-2.0-or-later
"""What the BPF source does outside the kernel. Nothing here loads a program."""

import ctypes
import errno
import os

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given
from hypothesis import strategies as st
from kvmeter.build import bpf_object
from kvmeter.counters.reason_codes import Vendor
from kvmeter.counters.sources import bpf, bpf_loader, bpf_records
from kvmeter.counters.sources.bpf_records import Config, Details, Record, counters
from kvmeter.counters.sources.processes import local_process
from kvmeter.counters.tracers import CannotTraceError
from support import assert_refused, kvmeter

PORT_READ, OTHER_PORT_READS = 2, bpf_records.KEPT_ADDRESSES + 2


def test_the_structures_are_those_of_the_program():
    with bpf_object.bpf_object().open("rb") as file:
        elf = ELFFile(file)
        assert elf.get_section_by_name(".rodata").data_size == ctypes.sizeof(Config)
        symbols = elf.get_section_by_name(".symtab").iter_symbols()
        programs = {symbol.name for symbol in symbols if symbol["st_info"].type == "STT_FUNC"}
        (unit,) = elf.get_dwarf_info(relocate_dwarf_sections=False).iter_CUs()
        sizes = {d.attributes["DW_AT_byte_size"].value for d in unit.iter_DIEs() if is_struct(d)}
    assert {"intel_direct_reasons", "amd_probed_details", *bpf_loader.DETAIL_PROGRAMS} <= programs
    assert {ctypes.sizeof(Record), ctypes.sizeof(Details)} <= sizes


def is_struct(die):
    return die.tag == "DW_TAG_structure_type" and "DW_AT_byte_size" in die.attributes


def test_a_checkout_compiles_again_when_the_source_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("KVMETER_CACHE", str(tmp_path / "cache"))
    (source := tmp_path / "program/exits.c").parent.mkdir()
    monkeypatch.setattr(bpf_object, "_INSTALLED", source.with_suffix(".o"))
    for name in ("first_draft", "second_draft"):
        source.write_text(f"int {name}(void) {{ return 0; }}")
        assert name.encode() in bpf_object.bpf_object().read_bytes()


# From the vendors' manuals: the exit's code, the low bits of its detail, and our name for it.
@pytest.mark.parametrize(
    ("vendor", "code", "detail", "reason"),
    [
        (Vendor.INTEL, 10, None, "cpuid"),
        (Vendor.INTEL, 28, 0x13, "cr3_read"),
        (Vendor.INTEL, 28, 0x30, "cr0_write"),
        (Vendor.INTEL, 0, 2, "nmi"),
        (Vendor.INTEL, 0, 14, "page_fault"),
        (Vendor.INTEL, 0, 6, "exception"),
        (Vendor.INTEL, 200, None, "other"),
        (Vendor.AMD, 0x7C, 0, "msr_read"),
        (Vendor.AMD, 0x7C, 1, "msr_write"),
        (Vendor.AMD, 0x400, 0x0D, "tdp_misconfig"),
        (Vendor.AMD, 0x400, 0x04, "tdp_fault"),
    ],
)
def test_the_tables_lead_to_the_common_names(vendor, code, detail, reason):
    config, record = bpf_records.config_for(vendor, False), Record()
    number = config.by_code[code]
    record.exits[number if detail is None else config.by_detail[number - 1][detail]] = 7
    vcpu = counters(0, record, Record(), addresses=False)
    assert {name: n for name, n in vcpu.stats.items() if n} == {"exits": 7, f"exit_{reason}": 7}
    assert (vcpu.counter(f"exit_{reason}_ns"), vcpu.counter("exit_invalid_state")) == (None, None)


@given(st.lists(st.integers(0, 5)), st.lists(st.integers(0, 5)))
def test_evictions_lose_no_access_and_invent_none(earlier, later):
    """A table with one place, filled as the program does it."""
    record, copies = Details(), []
    entry, evicted = record.accesses[0], record.accesses[OTHER_PORT_READS]
    for ports in (earlier, later):
        for key in (PORT_READ << 61 | port for port in ports):
            if entry.key != key:
                evicted.weight += entry.weight - entry.inherited
                entry.key, entry.inherited = key, entry.weight
            entry.weight += 1
        copies.append(Details.from_buffer_copy(record))
    accesses = counters(0, copies[1], copies[0], addresses=True).accesses
    assert sum(access.count for access in accesses) == len(later)
    assert all(a.count <= later.count(a.address) for a in accesses if a.address is not None)


def test_nothing_is_loaded_without_a_vcpu(monkeypatch):
    monkeypatch.setattr(bpf, "Program", lambda _: pytest.fail("it tried to load the program"))
    with pytest.raises(CannotTraceError, match="no vCPU"):
        bpf.watch(local_process(os.getpid()), detailed=False)


def test_an_unforeseen_refusal_quotes_the_verifier(tmp_path, monkeypatch):
    monkeypatch.setattr(bpf_loader, "_BTF", tmp_path)
    (tmp_path / "kvm_amd").touch()
    log = "7: (67) r1 <<= 32\nR1 pointer arithmetic prohibited\nprocessed 76 insns\n"
    refusal = bpf_loader._refusal(OSError(errno.EACCES, "denied"), log, Vendor.AMD)
    assert refusal == "the kernel refused our BPF program (R1 pointer arithmetic prohibited)"


@pytest.mark.parametrize(
    "options", [("--once", "--bpf"), ("--once", "--timing"), ("--timing", "--no-bpf")]
)
def test_the_exporter_refuses_what_bpf_cannot_give(options):
    assert_refused(kvmeter("export", *options), "BPF")
