# SPDX-License-Identifier: GPL-2.0-or-later
"""The series' KVM selftest, built with the kernel's selftest library."""

import shutil
from pathlib import Path

from kvmeter.build.cache import content_key, locked, product, read_tree, recent
from kvmeter.build.overlay import lay_over
from kvmeter.build.patch_queue import PatchQueue
from kvmeter.build.requirements import require
from kvmeter.build.sources import Source
from kvmeter.build.steps import JOBS, Step

_SELFTESTS = "tools/testing/selftests"
# Not every version has all of these.
_DIRECTORIES = (
    *(f"{_SELFTESTS}/{name}" for name in ("kvm", "cgroup/lib", "clone3", "vfio/lib")),
    *(f"tools/{name}" for name in ("include", "arch/x86", "build")),
)
_FILES = (
    f"{_SELFTESTS}/lib.mk",
    f"{_SELFTESTS}/kselftest.h",
    "scripts/subarch.include",
    "tools/lib/rbtree.c",
)
_UAPI = "arch/x86/include/uapi"
# The test uses no VFIO, whose library would need libuuid here and in the lab.
_WITHOUT_VFIO = ("LIBVFIO_O=", "LDLIBS=-ldl")


def build_selftest(source: Source, queue: PatchQueue) -> Path:
    patched = queue.patched_files(source.tree)
    patched = {n: content for n, content in patched.items() if n.startswith((_SELFTESTS, _UAPI))}

    def build(out: Path) -> None:
        require("gcc", "make", "rsync")
        files = {name: (source.tree / name).read_bytes() for name in _FILES}
        files |= read_tree(source.tree, *_DIRECTORIES)
        name = recent("selftest-work", source.key) if source.own else f"selftest-work-{source.key}"
        with locked(name) as work:
            step = Step("Building the KVM selftest", work)
            step.run("make", "-C", source.tree, f"O={work}/headers", JOBS, "headers")
            lay_over(work / "tree", files | patched, pristine=None)
            directory = work / "tree" / _SELFTESTS / "kvm"
            test = next(name for name in patched if name.endswith("/kvmeter_test.c"))
            program = work / "tree" / test.removesuffix(".c")
            includes = f"KHDR_INCLUDES=-isystem {work}/headers/usr/include"
            ours = f"EXTRA_CFLAGS=-Werror -idirafter {work}/tree/{_UAPI}"
            step.run("make", JOBS, includes, ours, *_WITHOUT_VFIO, program, cwd=directory)
            shutil.copy(program, out)

    return product("selftest", content_key(source.key, patched), build, source.own) / "kvmeter_test"
