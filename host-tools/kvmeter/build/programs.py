# SPDX-License-Identifier: GPL-2.0-or-later
"""Our own C programs and modules, each directory built by its Makefile or Kbuild file."""

from pathlib import Path

from kvmeter.build.cache import content_key, empty_directory, product, read_tree, write_changed
from kvmeter.build.kernel import Kernel
from kvmeter.build.requirements import require
from kvmeter.build.steps import JOBS, Step
from kvmeter.errors import BrokenKernelError


def build_programs(name: str, sources: Path, subdirectory: str = ".") -> Path:
    """Build a copy of `sources`, and return the directory that make ran in."""
    files = read_tree(sources)

    def build(out: Path) -> None:
        require("gcc", "make")
        write_changed(empty_directory(out / "tree"), files)
        Step(f"Building the {name}", out).run("make", JOBS, cwd=out / "tree" / subdirectory)

    directory = product(name.lower().replace(" ", "-"), content_key(files), build)
    return directory / "tree" / subdirectory


def build_module(kernel: Kernel, sources: Path) -> Path:
    """The external module that is named after its directory."""
    files = read_tree(sources)

    def build(out: Path) -> None:
        write_changed(empty_directory(out / "tree"), files)
        step = Step(f"Building the {sources.name} module", out, BrokenKernelError)
        step.run(*kernel.make_external(out / "tree"))

    directory = product(sources.name, content_key(kernel.key, files), build, kernel.transient)
    return directory / "tree" / f"{sources.name}.ko"
