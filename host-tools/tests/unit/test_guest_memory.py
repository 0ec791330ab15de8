# SPDX-License-Identifier: GPL-2.0-or-later
"""Reading a guest's symbols from a made-up memory, which may also be broken or hostile."""

import mmap
import os
import random
import struct
from collections import defaultdict
from pathlib import Path

import pytest
from kvmeter.attribution import linux
from kvmeter.attribution.memory import PAGE, LocalMemory, ram_blocks
from kvmeter.attribution.naming import Namer
from kvmeter.attribution.symbols import Symbol
from kvmeter.counters.code import Code, CodeRow, Mode

GIB, BLOCK = 1 << 30, 0x7F0000000000
MAP, DIRECT, MODULE = 0xFFFFFFFF80000000, 0xFFFF888000000000, 0xFFFFFFFFC0001000
CPUID = b"\x0f\xa2"


class Ram:
    """A VMM with 4 GiB of guest memory. What does not fit below `hole` lies above 4 GiB."""

    def __init__(self, hole=3 * GIB):
        self.hole, self.reads = hole, 0
        self.pages = defaultdict(lambda: bytearray(PAGE))

    def maps(self):
        return f"{BLOCK:x}-{BLOCK + 4 * GIB:x} rw-p 00000000 00:00 0 \n"

    def write(self, physical, content):
        at = BLOCK + (physical if physical < self.hole else physical - 4 * GIB + self.hole)
        self.pages[at - at % PAGE][at % PAGE : at % PAGE + len(content)] = content

    def read(self, address, size):
        self.reads += 1
        pages = range(address - address % PAGE, address + size, PAGE)
        return b"".join(self.pages.get(p, bytes(PAGE)) for p in pages)[address % PAGE :][:size]

    def pages_starting_with(self, prefix, block):
        return iter([at for at, page in sorted(self.pages.items()) if page.startswith(prefix)])


class Linux:
    """Laid out as kernel/kallsyms.c and include/linux/module.h say, with one module."""

    def __init__(self, ram, slide=0x1A000000, physical=0x2000000, function="probe_cpu"):
        self.ram, self.tables = ram, {}
        self.root = self.free = physical
        self.text = text = MAP + 0x1000000 + slide
        self.head, self.table = text + 0x2000, text + 0x3000
        symbols = [("T_stext", 0), (f"t{function}", 0x40), ("T_etext", 0x80), ("dmodules", 0x2000)]
        facts = {"init_top_pgt": MAP + self.root, "_stext": text, "init_uts_ns": text + 0x2100}
        facts["swapper_pg_dir"] = facts["init_top_pgt"]
        self.put(text + 0x48, CPUID)
        self.put(facts["init_uts_ns"], b"Linux\0(none)\x006.12.0\0")
        facts["mem_section"] = top = DIRECT + 4 * GIB + physical
        self.put(top, struct.pack("<Q", top + 64), 4 * GIB + physical)
        parts = {
            "num_syms": struct.pack("<Q", len(symbols)),
            "relative_base": struct.pack("<Q", text),
            "offsets": b"".join(struct.pack("<i", -1 - offset) for _, offset in symbols),
            # Each byte is the token for itself.
            "names": b"".join(bytes([len(name)]) + name.encode() for name, _ in symbols),
            "token_table": b"".join(bytes([byte or 1, 0]) for byte in range(256)),
            "token_index": struct.pack("<256H", *range(0, 512, 2)),
        }
        for number, (name, content) in enumerate(parts.items()):
            self.put(at := self.table + 512 * number, content)
            facts[f"kallsyms_{name}"] = at
        self.add_module()
        lines = ["OSRELEASE=6.12.0", "PAGESIZE=4096", "NUMBER(phys_base)=0"]
        lines += [f"SYMBOL({name})={value:x}" for name, value in facts.items()]
        self.note, self.note_at = "\n".join([*lines, ""]), physical - PAGE
        ram.write(self.note_at, self.note.encode())

    def add_module(self):
        link, table = MODULE + PAGE + 8, MODULE + PAGE + 2048
        self.put(MODULE + 4, CPUID)
        self.put(self.head, struct.pack("<Q", link))
        self.put(link, struct.pack("<QQ", self.head, self.head) + b"vendor\x1b[2J")
        self.put(link + 800, struct.pack("<4Q", table, 1, table + 24, table + 40))
        self.put(table, struct.pack("<IBxHQQ", 1, 2, 1, MODULE, 32) + b"\0poll_card\0")

    def new_page(self):
        self.free += PAGE
        return self.free

    def put(self, address, content, frame=None):
        table = self.root
        for shift in (39, 30, 21, 12):
            place = table + 8 * (address >> shift & 511)
            if place not in self.tables:
                self.tables[place] = frame if frame and shift == 12 else self.new_page()
                self.ram.write(place, struct.pack("<Q", self.tables[place] | 1))
            table = self.tables[place]
        self.ram.write(table + address % PAGE, content)

    def exits(self):
        addresses = (self.text + 0x48, MODULE + 4, MODULE + 8)
        return Code(tuple(CodeRow("cpuid", Mode.KERNEL, address, 5) for address in addresses))


def names(code):
    return [row.function for row in code.rows]


@pytest.fixture
def without_drgn(monkeypatch):
    """drgn takes a process of its own, which is too slow for many examples."""

    def decode(vmcoreinfo, address, content):
        text = address - 0x3000
        return [Symbol(text + 0x40, 64, "probe_cpu"), Symbol(text + 0x2000, 0, "modules", False)]

    monkeypatch.setattr(linux, "decode_kallsyms", decode)


def test_the_kernel_that_runs_names_its_code_and_not_that_of_an_earlier_boot():
    Linux(ram := Ram(), slide=0x6000000, physical=0x1000000, function="stale")
    code = Namer(memory=ram).named(Linux(ram).exits())
    # The last address is in the module, but has no CPUID: other code was there at the time.
    assert (names(code), code.notes) == (["probe_cpu", "poll_card", None], ())


@pytest.mark.parametrize("hole", [2 * GIB, 3 * GIB, 13 * GIB // 4])
def test_the_hole_below_4_gib_is_found(hole):
    guest = Linux(ram := Ram(hole))
    (kernel,) = linux.linux_kernels(ram)
    top = kernel.fact("SYMBOL", "mem_section")
    assert (kernel.word(top), kernel.read(guest.text + 0x48, 2)) == (top + 64, CPUID)


def test_a_table_that_drgn_cannot_decode_costs_only_the_names():
    guest = Linux(ram := Ram())
    guest.put(guest.table, struct.pack("<Q", 500))
    guest.put(guest.table + 3 * 512, b"\xff" * 512)
    code = Namer(memory=ram).named(guest.exits())
    assert names(code) == [None] * 3
    assert "drgn cannot decode" in code.notes[0]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda guest: guest.ram.write(guest.note_at, b"other"), "no 64-bit Linux"),
        (
            lambda g: g.ram.write(g.note_at, g.note.replace("kall", "none").encode()),
            "older than 6.0",
        ),
        (lambda guest: guest.put(guest.table, b"\xff" * 4), "claims a table of 17,"),
        (lambda g: g.put(MODULE + PAGE + 8, struct.pack("<Q", MODULE + PAGE + 8)), "does not end"),
        (lambda guest: guest.put(MODULE + PAGE + 832, b"\xff" * 8), "claim more symbols"),
    ],
)
def test_a_guest_that_cannot_be_read_keeps_its_addresses_and_gets_one_line(
    spoil, cause, without_drgn
):
    spoil(guest := Linux(Ram()))
    code = Namer(memory=guest.ram).named(guest.exits())
    (note,) = code.notes
    assert cause in note
    assert [row.address for row in code.rows] == [row.address for row in guest.exits().rows]


def test_random_damage_ends_quickly_and_without_an_error(without_drgn):
    for seed in range(100):
        guest, chance = Linux(Ram()), random.Random(seed)
        used = [
            (p, at) for p in guest.ram.pages.values() for at in (*range(0, 400, 3), 808, 832, 2048)
        ]
        for page, at in chance.sample([(p, at) for p, at in used if any(p[at : at + 8])], 2):
            page[at] = chance.randrange(256)
        Namer(memory=guest.ram).named(guest.exits())
        assert guest.ram.reads < 20_000


def test_a_search_of_a_process_touches_no_page_that_was_not_resident():
    with mmap.mmap(-1, 900 << 20) as memory:
        memory[7 * PAGE : 7 * PAGE + 6] = b"needle"
        vmm = LocalMemory(os.getpid())
        block = next(block for block in ram_blocks(vmm) if len(block) == len(memory))
        assert list(vmm.pages_starting_with(b"needle", block)) == [block.start + 7 * PAGE]
        assert vmm.read(block.start + 7 * PAGE, 6) == b"needle"
        resident = (
            Path("/proc/self/smaps")
            .read_text()
            .partition(f"{block.start:x}-")[2]
            .partition("Rss:")[2]
        )
        assert int(resident.split()[0]) <= 2048
