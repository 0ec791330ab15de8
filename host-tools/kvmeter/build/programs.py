# SPDX-License-Identifier: GPL-2.0-or-later
"""Our own C programs, each directory built by its Makefile."""

from pathlib import Path

from kvmeter.build.cache import content_key, empty_directory, product, read_tree, write_changed
from kvmeter.build.requirements import require
from kvmeter.build.steps import JOBS, Step


def build_programs(name: str, sources: Path, subdirectory: str = ".") -> Path:
    """Build a copy of `sources`, and return the directory that make ran in."""
    files = read_tree(sources)

    def build(out: Path) -> None:
        require("gcc", "make")
        write_changed(empty_directory(out / "tree"), files)
        Step(f"Building the {name}", out).run("make", JOBS, cwd=out / "tree" / subdirectory)

    directory = product(name.lower().replace(" ", "-"), content_key(files), build)
    return directory / "tree" / subdirectory
