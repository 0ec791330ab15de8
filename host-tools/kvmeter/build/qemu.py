# SPDX-License-Identifier: GPL-2.0-or-later
"""The patched QEMU, with the firmware that it needs beside it."""

import importlib.metadata
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvmeter.build.cache import Files, content_key, empty_directory, locked, product, write_changed
from kvmeter.build.overlay import lay_over
from kvmeter.build.patch_queue import PatchQueue
from kvmeter.build.requirements import require
from kvmeter.build.sources import Source
from kvmeter.build.steps import JOBS, Step

PROGRAM = "qemu-system-x86_64"
# Debian's source has no firmware in it.
FIRMWARE = ("bios-256k.bin", "kvmvapic.bin", "linuxboot_dma.bin", "multiboot_dma.bin")
TOOLS = ("gcc", "git", "ninja", "pkg-config", "glib-2.0", "zlib", *FIRMWARE)
_OPTIONS = (
    "--target-list=x86_64-softmmu",
    "--without-default-features",
    "--enable-kvm",
    "--enable-tcg",
    "--disable-download",
    "--disable-docs",
    "--disable-tools",
    "--disable-install-blobs",
    "--disable-debug-info",
    "--disable-fdt",
    "--disable-werror",
    "--prefix=/usr",
)


def _configure_environment() -> dict[str, str]:
    """configure sees only our own site-packages, but pipx keeps wheel in a shared one."""
    place = Path(str(importlib.metadata.distribution("wheel").locate_file("")))
    return {} if place == Path(sysconfig.get_path("purelib")) else {"PYTHONPATH": str(place)}


def _configure(step: Step, tree: Path, objects: Path) -> None:
    """Configure, unless the Python that did so last is still there for meson to run again."""
    stamp = step.directory / "configured-with"
    if stamp.exists() and Path(stamp.read_text()).exists():
        return
    objects.mkdir(exist_ok=True)
    argv = (tree / "configure", f"--python={sys.executable}", *_OPTIONS)
    step.run(*argv, cwd=objects, env=_configure_environment())
    stamp.write_text(sys.executable)


@contextmanager
def configured_qemu(source: Source, patched: Files) -> Iterator[tuple[Step, Path]]:
    """The build directory that all queues share, so that an edit recompiles little."""
    require(*TOOLS)
    with locked(f"qemu-work-{content_key(source.key, *_OPTIONS)}") as work:
        step = Step(f"Building QEMU {source.release}", work)
        tree, objects = work / "tree", work / "objects"
        if not (work / "copied").exists():
            subprocess.run(["cp", "-aT", source.tree, empty_directory(tree)], check=True)
            (work / "copied").touch()
        lay_over(tree, patched, source.tree)
        _configure(step, tree, objects)
        yield step, objects


def build_qemu(source: Source, queue: PatchQueue) -> Path:
    """A prefix with bin/qemu-system-x86_64 and share/qemu."""
    require("git")
    patched = queue.patched_files(source.tree)

    def build(out: Path) -> None:
        with configured_qemu(source, patched) as (step, objects):
            step.run("ninja", JOBS, PROGRAM, cwd=objects)
            step.run("strip", "-o", empty_directory(out / "bin") / PROGRAM, objects / PROGRAM)
        found = require(*FIRMWARE)
        write_changed(out / "share/qemu", {name: found[name].read_bytes() for name in FIRMWARE})

    return product("qemu", content_key(content_key(source.key, *_OPTIONS), patched), build)
