# SPDX-License-Identifier: GPL-2.0-or-later
"""The patched KVM, built as external modules for a kernel that was built without the patches."""

import shutil
from pathlib import Path

from kvmeter.build.cache import Files, content_key, product, read_tree
from kvmeter.build.kernel import Kernel
from kvmeter.build.kernel_modules import MODULES
from kvmeter.build.layout import check_layout
from kvmeter.build.overlay import lay_over
from kvmeter.build.patch_queue import PatchQueue
from kvmeter.build.requirements import require
from kvmeter.build.steps import JOBS, Step
from kvmeter.errors import BrokenKernelError

_SOURCE_DIRECTORIES = ("arch/x86/kvm", "virt/kvm")
# This header includes KVM's trace.h by a path relative to itself, so ours needs a copy of it.
_TRACE_HEADERS = ("include/trace/define_trace.h",)
_INCLUDE_DIRECTORIES = ("arch/x86/kvm", "arch/x86/include", "include", "arch/x86/include/uapi")


def build_kvm_modules(kernel: Kernel, queue: PatchQueue) -> Path:
    """A directory with the three patched modules."""
    require("git")
    return modules_from(kernel, queue.patched_files(kernel.source.tree))


def modules_from(kernel: Kernel, patched_files: Files) -> Path:
    patched = {
        name: content
        for name, content in patched_files.items()
        if not name.startswith(("Documentation/", "tools/"))
    }

    def build(out: Path) -> None:
        pristine = kernel.source.tree
        files = {name: (pristine / name).read_bytes() for name in _TRACE_HEADERS}
        files |= read_tree(pristine, *_SOURCE_DIRECTORIES)
        with kernel.external_work("kvm-work") as (base, work):
            step = Step("Building the patched KVM modules", work, BrokenKernelError)
            overlay = work / "tree"
            lay_over(overlay, files | patched, pristine=None)
            # NOSTDINC_FLAGS is the one variable that Kbuild puts before its own include paths.
            includes = " ".join(f"-I{overlay / name}" for name in _INCLUDE_DIRECTORIES)
            ours_first = f"NOSTDINC_FLAGS=-nostdinc {includes}"
            check_layout(step, base, ours_first, out)
            sources = overlay / "arch/x86/kvm"
            step.run(*base.make_external(sources), ours_first, "KCFLAGS=-Werror", JOBS)
            for name in MODULES:
                shutil.copy(sources / name, out)

    return product("kvm", content_key(kernel.key, patched), build, kernel.transient)
