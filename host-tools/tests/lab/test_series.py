# SPDX-License-Identifier: GPL-2.0-or-later
"""Slow checks of the KVM series, for `make test-all`: they build it many times over."""

import subprocess
from dataclasses import replace

import pytest
from checks import assert_events_exact, run_counts, run_selftest
from kvmeter.build.cache import write_changed
from kvmeter.build.kvm_modules import MODULES, modules_from
from kvmeter.build.steps import JOBS, Step
from kvmeter.errors import KvmeterError
from kvmeter.hosts.kvm import KvmChoice
from kvmeter.hosts.lab import boot_lab
from kvmeter.hosts.lab_image import standard_lab
from support import load_kvm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("series")]


def mutated(stack, name, old, new=""):
    files = stack.kvm_queue.patched_files(stack.pristine_linux.tree)
    assert files[name].count(old.encode()) == 1
    return files | {name: files[name].replace(old.encode(), new.encode())}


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
        (
            "mmu/mmu.c",
            "if (tdp_enabled)\n\t\tkvm_make_request(KVM_REQ_TLB_FLUSH_GUEST",
            "if (0)\n\t\tkvm_make_request(KVM_REQ_TLB_FLUSH_GUEST",
        ),
        selftest,
        "Expected 13 flushes",
    ),
    "stale-cr3": (
        "intel",
        ("vmx/kvmeter_traps.h", "\tkvm_read_cr3(vcpu);", "\t{}"),
        selftest,
        "sregs.cr3",
    ),
    "cpl-check": (
        "intel",
        ("x86.c", "int r;\n\n\tif (!kvm_require_cpl(vcpu, 0))", "int r;\n\n\tif (0)"),
        counts,
        "FAIL: CPU 0: every bad operand faults",
    ),
    "cr0-write": (
        "intel",
        ("vmx/vmx.c", "~vmx_kvmeter_controls(vcpu)", "~0"),
        counts_without_unrestricted_guest,
        "cr3_writes",
    ),
    "nested-vmx": (
        "intel",
        ("vmx/nested.c", "&= ~VMX_KVMETER_CONTROLS", "&= ~0"),
        selftest,
        "warned: .* handle_cr",
    ),
    "svm-init": ("amd", ("svm/svm.c", "\tsvm_kvmeter_update_traps(vcpu);\n"), counts, "cr3_writes"),
    "nested-svm": (
        "amd",
        ("svm/nested.c", "\tsvm_kvmeter_strip_traps(&svm->vcpu, c);\n"),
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


def test_a_patch_that_moves_a_field_is_refused(stack):
    start = "struct kvm_vcpu_arch {\n"
    files = mutated(stack, "arch/x86/include/asm/kvm_host.h", start, start + "\tu64 extra[8];\n")
    with pytest.raises(KvmeterError, match=r"the patches move kvm_vcpu\.arch\."):
        modules_from(stack.kernel, files)


def test_every_patch_builds(stack):
    for files in list(stack.kvm_queue.stages(stack.pristine_linux.tree))[1:]:
        assert all((modules_from(stack.kernel, files) / name).exists() for name in MODULES)


def test_the_series_builds_in_tree(stack, tmp_path):
    tree = tmp_path / "linux"
    subprocess.run(["cp", "-a", stack.pristine_linux.tree, tree], check=True)
    write_changed(tree, stack.kvm_queue.patched_files(stack.pristine_linux.tree))
    # With the options that compile the hooks which the lab's kernel leaves out.
    config = (stack.kernel.objects / ".config").read_text()
    (tree / ".config").write_text(config + "CONFIG_KVM_XEN=y\nCONFIG_KVM_HYPERV=y\n")
    step = Step("Building in tree", tmp_path)
    step.run("make", "olddefconfig", cwd=tree)
    step.run("make", JOBS, "KCFLAGS=-Werror", "arch/x86/kvm/", "kernel/entry/", cwd=tree)
    for name in ("kvm.o", "kvm-intel.o", "kvm-amd.o", "xen.o"):
        assert b"kvmeter" in (tree / "arch/x86/kvm" / name).read_bytes()
    subprocess.run(["rm", "-rf", tree], check=True)
