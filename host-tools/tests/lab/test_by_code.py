# SPDX-License-Identifier: GPL-2.0-or-later
"""--by-code against guests whose functions each make a known number of exits."""

import importlib.util
import json
import re
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePosixPath

import pytest
from inside_lab import lab_with_kvmeter, python_argv
from kvmeter.attribution.booted import observe_code
from kvmeter.attribution.naming import Namer
from kvmeter.attribution.symbol_files import read_symbols
from kvmeter.attribution.wishes import checked_wishes
from kvmeter.counters.code import Code, CodeRow
from kvmeter.counters.counting import count
from kvmeter.vm.guest import start_guest
from planted import (
    IN_KERNEL,
    IN_PROGRAMS,
    PREPARE,
    PROGRAMS,
    ROUNDS_IN_KERNEL,
    by_function,
    planted_guest,
    program,
)
from support import ALL_TRAPS, PATIENCE, guest_spec, in_labs, load_kvm, wait_for

ROUNDS = 101
# Debian's kernel takes many minutes to boot inside Bochs.
LONG = 6 * PATIENCE


def count_by_code(lab, spec, *symbols):
    observer = partial(observe_code, checked_wishes(symbols, False, ()), spec.image)
    run = count(lab, spec, None, LONG, observer)
    assert run.exit_code == 0, run.console
    code = run.snapshot.code
    assert code.exact, code.notes
    assert sum(row.count for row in code.rows) == run.snapshot.total("exits")
    return run.snapshot, by_function(map(asdict, code.rows))


@in_labs("intel", "amd")
def test_a_bare_guest_is_named_from_its_image_and_agrees_with_the_counters(lab):
    other_guest = guest_spec("features").image
    snapshot, _ = count_by_code(lab, guest_spec("counts", traps=ALL_TRAPS), other_guest)
    reasons = Counter()
    for row in snapshot.code.rows:
        reasons[f"exit_{row.reason}"] += row.count
    assert reasons == +Counter(snapshot.vcpus[0].exit_reasons)
    named = {(row.reason, row.count): row for row in snapshot.code.rows if row.function}
    for site in (("cpuid", 29), ("hypercall", 31), ("io", 37), ("msr_read", 41), ("invlpg", 23)):
        assert named[site].function in ("make_events", "counted_events")
        assert named[site].time_ns > 0
    assert named["msr_read", 41].mode == "kernel"
    (refusal,) = snapshot.code.refused
    assert "features.flat does not fit the guest" in refusal


@pytest.mark.slow
@in_labs("amd", "intel")
def test_storms_planted_in_debians_kernel_are_named_and_exact(lab, stack):
    storms = [ROUNDS_IN_KERNEL.format(ROUNDS), *(f"{name} {ROUNDS}" for name in PROGRAMS)]
    script = f"{PREPARE}\n{' & '.join(storms)} & wait"
    spec = planted_guest(stack, script, append="acpi=off pci=off", traps=("cr3",))
    snapshot, found = count_by_code(lab, spec, *map(program, PROGRAMS))
    print(*found.most_common(40), snapshot.code.notes, snapshot.code.refused, sep="\n")
    expected = {key: ROUNDS * each for key, each in (IN_KERNEL | IN_PROGRAMS).items()}
    assert {key: found[key] for key in expected} == expected
    (note,) = snapshot.code.notes
    assert "divided among processes and callers" in note
    assert snapshot.code.refused == ()


@pytest.mark.slow
@in_labs("amd")
def test_a_scan_of_addresses_hides_no_storm_and_a_nested_guest_gets_no_names(lab, stack):
    load_kvm(lab, variant="stock")
    root = stack.linux_root(("guest-exit", "nested-guest"))
    root.add_program("bin/scan", program("scan"))
    modules = [stack.kernel.stock_modules / name for name in ("kvm.ko", "kvm-amd.ko")]
    modules[:0] = stack.kernel.kvm_dependencies
    for module in modules:
        root.add(module.name, module)
    steps = ["scan 40000 777", *(f"insmod {m.name}" for m in modules), "nested-guest 555"]
    spec = replace(guest_spec("linux", f'quiet -- "{" && ".join(steps)}"'), initrd=root.cached())
    snapshot, found = count_by_code(lab, spec, program("scan"))
    rows = snapshot.code.rows
    print(*rows[:12], sep="\n")
    assert found["late_storm", "scan", "user", "cpuid"] == 777
    assert len(rows) <= 32768 + 50
    (rest,) = (row for row in rows if (row.reason, row.address) == ("cpuid", None))
    assert rest.count >= 40000 - 32768
    nested = [row for row in rows if row.l2]
    assert nested
    assert all(row.address < 0x10000 and not row.function for row in nested)
    # Our own kernel has no VMCOREINFO, so this name is from the System.map of its build.
    assert found["io_serial_out", None, "kernel", "io"] > 0


# Python takes ten seconds to start in a lab, so one process runs every command.
COMMANDS = """
import contextlib, io, json, sys
sys.path.append(sys.argv[1])
from kvmeter.cli.main import kvmeter
from kvmeter.errors import KvmeterError
for arguments in sys.argv[2:]:
    with contextlib.redirect_stdout(out := io.StringIO()):
        try:
            kvmeter.main([*arguments.split(), "--format=json"], standalone_mode=False)
        except KvmeterError as error:
            print(error, file=sys.stderr)
    print(json.dumps(json.loads(out.getvalue() or "null")))
"""


def drgn_files():
    places = [
        Path(importlib.util.find_spec(name).origin) for name in ("_drgn", "drgn", "_drgn_util")
    ]
    return {str(path): path for path in (places[0], places[1].parent, places[2].parent)}


def assert_shares(rows):
    found = by_function(rows)
    expected = {key: each for key, each in IN_KERNEL.items() if key[3] != "cr3_write"}
    total = sum(found[key] for key in expected)
    for key, each in expected.items():
        assert found[key] / total == pytest.approx(each / sum(expected.values()), abs=0.02), key


@pytest.mark.slow
def test_a_running_guest_on_stock_kvm(stack, tmp_path):
    copy = "cat /proc/kallsyms >/kallsyms; dd if=/kallsyms of=/dev/vda bs=1M conv=fsync"
    script = f"{PREPARE}\n{copy}\necho storming\n{ROUNDS_IN_KERNEL.format(2**31)}"
    disk = ("-drive", "file=/tmp/disk,format=raw,if=virtio")
    # With this much memory, a part of it lies above the hole for devices.
    spec = planted_guest(stack, script, with_drivers=True, memory_mib=4096, qemu_options=disk)
    files = drgn_files()
    watch = "--qmp /tmp/work*/user.qmp --timeout 600 --interval 3"
    with lab_with_kvmeter(
        stack, "amd", ["perf"], "stock", files, "6.12", cpus=2, memory_mib=2048
    ) as lab:
        lab.output("sh", "-c", "truncate -s 16M /tmp/disk; echo 1 >/proc/sys/vm/overcommit_memory")
        with start_guest(lab, spec) as guest:
            wait_for(guest, "storming")
            lab.output("sh", "-c", r"tr -d '\0' </tmp/disk >/tmp/kallsyms")
            argv = python_argv(
                COMMANDS,
                Path(next(iter(files))).parent,
                f"stat {watch} --by-code --no-perf",
                f"stat {watch} --by-code --no-perf --guest-memory --flame /tmp/exits.folded",
                f"stat {watch} --by-code --perf --symbols /tmp/kallsyms",
                f"doctor {watch} --guest-memory",
            )
            result = lab.run(argv, seconds=LONG)
            print(result.stderr.decode())
            assert not any(event["event"] == "STOP" for event in guest.qmp.events())
        folded = lab.output("cat", "/tmp/exits.folded")
        lab.get(PurePosixPath("/tmp/kallsyms"), kallsyms := tmp_path / "kallsyms")
    plain, from_memory, from_file, doctor = map(json.loads, result.text.splitlines())
    assert plain["code"]
    assert not any(row["function"] for row in plain["code"])
    assert "--guest-memory" in plain["code_notes"][0]
    for answer, source in ((from_memory, "bpf"), (from_file, "perf")):
        assert (answer["code_notes"], answer["sources"][-1]) == ([], source)
        assert_shares(answer["code"])
    assert re.search(r"^kernel;planted_cpuid \[planted\];cpuid \d+$", folded, re.M)
    evidence = [text for finding in doctor["findings"] for text in finding["evidence"]]
    # Which of the storms is found depends on the lab's speed.
    assert any(re.search(r"planted_\w+ \[planted\]", text) for text in evidence)

    # drgn and the guest's own /proc/kallsyms agree on each address, but for a choice of alias.
    listed = read_symbols(kallsyms).table
    for row in from_memory["code"]:
        if row["function"]:
            assert listed.function_at(row["address"]).address in {
                symbol.address for symbol in listed.symbols if symbol.name == row["function"]
            }
    # As a System.map, the same list lacks the modules and KASLR's offset.
    slide = listed.address_of("_stext") - 0xFFFFFFFF81000000
    (system_map := tmp_path / "System.map").write_text(
        "".join(
            f"{s.address - slide:x} {'T' if s.is_code else 'D'} {s.name}\n"
            for s in listed.symbols
            if not s.module and s.address > slide
        )
    )
    rows = tuple(CodeRow(**row) for row in plain["code"])
    found = by_function(map(asdict, Namer([read_symbols(system_map)]).named(Code(rows)).rows))
    assert found["ioread16be", None, "kernel", "io"] > 0
