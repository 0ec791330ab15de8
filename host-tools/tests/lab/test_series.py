# SPDX-License-Identifier: GPL-2.0-or-later
"""Slow checks of the series, for `make test-all`: they build them many times over."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from any_vmm import (
    VM_DIRECTORY,
    assert_page_wait_is_no_halt,
    read_switches,
    tiny_vm,
    write_switches,
)
from checks import assert_events_exact, run_counts, run_selftest
from kvmeter.build.cache import read_tree, write_changed
from kvmeter.build.kernel import configured_kernel, prepare_kernel
from kvmeter.build.kernel_modules import MODULES
from kvmeter.build.kvm_modules import modules_from
from kvmeter.build.patch_queue import git
from kvmeter.build.patch_workflow import export
from kvmeter.build.qemu import PROGRAM, configured_qemu
from kvmeter.build.sources import LINUX, QEMU
from kvmeter.build.stack import Stack
from kvmeter.build.steps import JOBS, Step
from kvmeter.counters.sources.qmp import QmpSource
from kvmeter.errors import KvmeterError
from kvmeter.hosts.kvm import KvmChoice
from kvmeter.hosts.lab import boot_lab
from kvmeter.hosts.lab_image import standard_lab
from kvmeter.vm import control
from kvmeter.vm.guest import start_guest
from support import guest_spec, load_kvm, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("series")]


def mutated(stack, name, pattern, new=""):
    files = stack.kvm_queue.patched_files(stack.pristine_linux.tree)
    changed, matches = re.subn(pattern.encode(), new.encode(), files[name])
    assert matches == 1
    return files | {name: changed}


def counts(lab):
    assert_events_exact(run_counts(lab))


def counts_without_unrestricted_guest(lab):
    load_kvm(lab, "unrestricted_guest=0")
    counts(lab)


def selftest(lab):
    status, output = run_selftest(lab)
    assert status == 0, output


# A check fails, or the lab's kernel warns.
FAILURES = (AssertionError, KvmeterError)
# A fix, the lab that needs it, how to take it out, and what must then fail with what message.
FIXES = {
    "invpcid-flush": (
        "amd",
        ("mmu/mmu.c", r"tdp_enabled(?=\)\s+kvm_make_request\(KVM_REQ_TLB_FLUSH_GUEST)", "0"),
        selftest,
        "Expected 13 flushes",
    ),
    "stale-cr3": (
        "intel",
        ("vmx/kvmeter_traps.h", r"kvm_read_cr3\(vcpu\);", "{}"),
        selftest,
        "sregs.cr3",
    ),
    "cpl-check": (
        "intel",
        ("x86.c", r"(\} operand;\s+int r;\s+if \()(?=.*cpl)", r"\g<1>0 && "),
        counts,
        "FAIL: CPU 0: every bad operand faults",
    ),
    "cr0-write": (
        "intel",
        ("vmx/vmx.c", r"~vmx_kvmeter_controls\(vcpu\)", "~0"),
        counts_without_unrestricted_guest,
        "cr3_writes",
    ),
    "nested-vmx": (
        "intel",
        ("vmx/nested.c", "&= ~VMX_KVMETER_CONTROLS", "&= ~0"),
        selftest,
        "warned: .* handle_cr",
    ),
    "wakeup-wait": (
        "amd",
        ("kvmeter/timing.c", r"BIT\(state->away\) & ASLEEP", "0"),
        selftest,
        "and waited for 0,",
    ),
    "page-wait": (
        "intel",
        ("kvmeter/timing.h", r"vcpu->arch.apf.halted", "0"),
        assert_page_wait_is_no_halt,
        "'time_page_wait_ns': 0",
    ),
    "svm-init": ("amd", ("svm/svm.c", r"svm_kvmeter_update_traps\(.*"), counts, "cr3_writes"),
    "nested-svm": (
        "amd",
        ("svm/nested.c", r"svm_kvmeter_strip_traps\(.*"),
        selftest,
        "exit_cr3_write",
    ),
}


@pytest.mark.parametrize("fix", FIXES)
def test_a_test_fails_without_the_fix(stack, fix):
    kind, (name, *change), check, message = FIXES[fix]
    modules = modules_from(stack.kernel, mutated(stack, f"arch/x86/kvm/{name}", *change))
    spec = replace(standard_lab(stack, kind), kvm_modules={"patched": modules})
    spec = replace(spec, cpus=2 if kind == "amd" else 1)
    with boot_lab(spec, KvmChoice()) as lab, pytest.raises(FAILURES, match=message):
        check(lab)


def test_a_protected_guest_is_left_alone(stack):
    """The labs' kernel cannot make one, so this KVM takes every VM for protected."""
    change = ("vm_type != KVM_X86_DEFAULT_VM", "vm_type == KVM_X86_DEFAULT_VM")
    modules = modules_from(stack.kernel, mutated(stack, "arch/x86/kvm/kvmeter/traps.c", *change))
    spec = replace(standard_lab(stack, "amd"), kvm_modules={"patched": modules})
    with boot_lab(spec, KvmChoice()) as lab:
        load_kvm(lab, "timing=1", "traps=cr3")
        with tiny_vm(lab, "misbehave", 1, "halt"):
            for text in ("traps=cr3", "timing=1"):
                assert "Operation not supported" in write_switches(lab, text)
            assert read_switches(lab) == ["traps=none budget=0 timing=0 pending=0"]
            assert write_switches(lab, "traps=none timing=0") == ""
            opened = lab.run(["sh", "-c", f"cat {VM_DIRECTORY}/vcpu0/kvmeter_samples"])
            assert b"Operation not supported" in opened.stderr


def test_a_patch_that_moves_a_field_is_refused(stack):
    change = (r"struct kvm_vcpu_arch \{", r"\g<0> u64 extra[8];")
    files = mutated(stack, "arch/x86/include/asm/kvm_host.h", *change)
    with pytest.raises(KvmeterError, match=r"the patches move kvm_vcpu\.arch\."):
        modules_from(stack.kernel, files)


def mailed_stages(queue, source, tmp_path):
    """The touched files after each patch of the export, as `git am` applies it to upstream's."""
    tree, identity = tmp_path / "tree", ("-c", "user.name=kvmeter", "-c", "user.email=")
    write_changed(tree, queue.originals(source.tree))
    git(tree, "init")
    git(tree, "add", "--all")
    git(tree, *identity, "commit", "-m", "Import")
    stages = []
    for patch in export(queue, source, tmp_path / "export"):
        git(tree, *identity, "am", "--whitespace=error", patch)
        names = git(tree, "ls-files").decode().splitlines()
        stages.append({name: (tree / name).read_bytes() for name in names})
    assert stages == list(queue.stages(source.tree))[1:]
    # Last first, since that is the one which the build tree is likely to hold.
    return stages[::-1]


@pytest.mark.parametrize("series", LINUX.packages)
def test_the_exported_kvm_series_builds_at_every_patch(series, tmp_path):
    stack = Stack(linux=series)
    for files in mailed_stages(stack.kvm_queue, stack.pristine_linux, tmp_path):
        modules = read_tree(modules_from(stack.kernel, files))
        assert b"exit_cpuid" in modules["kvm.ko"]
        assert set(MODULES) <= modules.keys()


@pytest.mark.parametrize("series", QEMU.packages)
def test_the_exported_qemu_series_builds_at_every_patch(series, tmp_path):
    stack = Stack(qemu=series)
    for files in mailed_stages(stack.qemu_queue, stack.pristine_qemu, tmp_path):
        with configured_qemu(stack.pristine_qemu, files) as (step, objects):
            assert ": warning: " not in step.run("ninja", JOBS, PROGRAM, cwd=objects)
            assert series in step.run(objects / PROGRAM, "--version")


def test_the_exported_guest_series_builds_at_every_patch(tmp_path):
    stack = Stack()
    source = stack.pristine_linux
    for files in mailed_stages(stack.guest_queue, source, tmp_path):
        with configured_kernel("Building", source, stack.kernel_config, files) as (step, make):
            assert ": warning: " not in step.run(*make, JOBS, "vmlinux")
            assert b"kvmeter" in (step.directory / "objects/vmlinux").read_bytes()


@pytest.mark.parametrize("series", LINUX.packages)
def test_the_series_builds_in_tree(series, tmp_path):
    stack, tree = Stack(linux=series), tmp_path / "linux"
    subprocess.run(["cp", "-a", stack.pristine_linux.tree, tree], check=True)
    write_changed(tree, stack.kvm_queue.patched_files(stack.pristine_linux.tree))
    shutil.copy(prepare_kernel(stack.pristine_linux, ("lab", "hooks")).objects / ".config", tree)
    step = Step("Building in tree", tmp_path)
    step.run("make", "olddefconfig", cwd=tree)
    step.run("make", JOBS, "KCFLAGS=-Werror", "arch/x86/kvm/", "kernel/entry/", cwd=tree)
    for name in ("kvm.o", "kvm-intel.o", "kvm-amd.o", "xen.o"):
        assert b"kvmeter" in (tree / "arch/x86/kvm" / name).read_bytes()
    subprocess.run(["rm", "-rf", tree], check=True)


def boots_with(guest, mask):
    """Reset into the mask, and say whether the guest then has PCID."""
    control.set_mask(guest.qmp, mask)
    control.reset(guest.qmp)
    wait_for(guest, "SUMMARY")
    return re.findall(r" pcid cpuid=(\d)", guest.console.text)[-1] == "1"


@pytest.mark.parametrize("kind", ["amd", "intel"])
@pytest.mark.parametrize(("linux", "qemu"), [("6.12", "11.1"), ("7.3", "10.0")])
def test_a_mixed_pair_counts_and_masks(linux, qemu, kind):
    with boot_lab(standard_lab(Stack(linux, qemu), kind), KvmChoice()) as lab:
        assert_events_exact(run_counts(lab, timing=True))
        with start_guest(lab, guest_spec("features", "stay"), one_boot=False) as guest:
            wait_for(guest, "SUMMARY")
            assert [boots_with(guest, mask) for mask in (["pcid"], [])] == [False, True]
        lab.check()


def test_settings_survive_a_reset_that_replaces_the_vm():
    """QEMU 11.1 can do that, after which KVM has new vCPUs that count from zero."""
    spec = guest_spec("features", "stay", mask=("pcid",), traps=("cr3",))
    option = {"path": "/machine", "property": "x-change-vmfd-on-reset", "value": True}
    with (
        boot_lab(standard_lab(Stack(qemu="11.1"), "amd"), KvmChoice()) as lab,
        start_guest(lab, spec, one_boot=False) as guest,
    ):
        wait_for(guest, "SUMMARY")
        before = QmpSource(guest.qmp).snapshot()
        guest.qmp.execute("qom-set", option)
        assert not boots_with(guest, ["pcid"])
        after = QmpSource(guest.qmp).snapshot()
        assert after.epoch != before.epoch
        assert after.vcpus[0].counter("cr3_writes") == before.vcpus[0].counter("cr3_writes") > 0
        assert boots_with(guest, [])
