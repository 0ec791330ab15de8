# SPDX-License-Identifier: GPL-2.0-or-later
"""BPF on each kernel and vendor. test_drop_in_modules.py runs the main checks in its own boots."""

import subprocess
from pathlib import Path

import bpf_checks as checks
import pytest
from inside_lab import lab_with_kvmeter
from kvmeter.build.programs import build_module
from kvmeter.build.stack import Stack

pytestmark = pytest.mark.slow
# Most do not depend on the vendor, and Python is slow to start in Bochs.
ON_AMD = (
    checks.check_the_design,
    checks.check_that_sleep_is_apart,
    checks.check_a_guest_that_scans_addresses,
    checks.check_that_preemption_is_apart,
    checks.check_the_exporter,
    checks.check_the_exporter_with_timing,
    checks.check_a_user_who_may_not_trace,
    checks.check_a_root_without_capabilities,
    checks.check_a_locked_down_kernel,
)
# The variant of KVM that each lab begins with, and its checks.
MATRIX = {
    ("amd", "6.1"): ("stock", ON_AMD),
    ("amd", "6.12"): ("stock", ON_AMD),
    ("intel", "6.1"): ("stock", [checks.check_the_design]),
    ("intel", "6.12"): (
        "patched",
        [
            checks.check_the_reasons_against_the_patches,
            checks.check_shadow_paging_against_the_patches,
            checks.check_the_design,
        ],
    ),
}


@pytest.mark.parametrize(("kind", "series"), MATRIX)
def test_debian_s_kernel(stack, kind, series):
    variant, chosen = MATRIX[kind, series]
    files, cpus = {"bin/tiny-vmm": checks.tiny_vmm()}, 2 if kind == "amd" else 1
    with lab_with_kvmeter(stack, kind, (), variant, files, series, cpus=cpus) as lab:
        for check in chosen:
            check(lab)


@pytest.mark.parametrize("kind", ["amd", "intel"])
def test_the_newest_kernel(kind, tmp_path):
    """Our build has no BTF, so its types go where libbpf looks next."""
    stack = Stack(linux="7.3")
    types = build_module(stack.kernel, Path(checks.__file__).with_name("kvm-types"))
    subprocess.run(["pahole", f"--btf_encode_detached={tmp_path}/btf", types], check=True)
    with lab_with_kvmeter(stack, kind, (), "stock", {"boot/btf": tmp_path / "btf"}) as lab:
        if kind == "amd":
            checks.assert_falls_back(lab, "the kernel has no BTF")
        lab.output("sh", "-c", "mv /boot/btf /boot/vmlinux-$(uname -r)")
        (checks.check_the_design if kind == "amd" else checks.check_the_reasons_alone)(lab)
