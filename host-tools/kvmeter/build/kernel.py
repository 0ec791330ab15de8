# SPDX-License-Identifier: GPL-2.0-or-later
"""The kernel of the labs and the Linux guest."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kvmeter.build.cache import Files, content_key, empty_directory, locked, product, recent
from kvmeter.build.kernel_config import Fragment, check_config, config_options
from kvmeter.build.kernel_modules import MODULES, ModuleDirectory
from kvmeter.build.kernel_tree import follow, work_name
from kvmeter.build.overlay import lay_over
from kvmeter.build.requirements import require
from kvmeter.build.sources import Source
from kvmeter.build.steps import JOBS, Step
from kvmeter.errors import BrokenKernelError

_INTERMEDIATES = shutil.ignore_patterns("*.o", "*.a", ".*.cmd", ".tmp_*", "source")
_IDENTITY = {"KBUILD_BUILD_USER": "kvmeter", "KBUILD_BUILD_HOST": "lab"}
TOOLS = ("gcc", "make", "bc", "bison", "flex", "lz4", "perl", "pkg-config", "libelf")


@dataclass(frozen=True)
class Kernel:
    source: Source
    objects: Path
    key: str
    make_options: tuple[str, ...] = ()
    # Whether it follows the user's edits, so that the cache keeps only the latest few.
    transient: bool = False

    def make_external(self, directory: Path) -> tuple[str | Path, ...]:
        """The command that builds the modules of `directory` for this kernel."""
        places = ("-C", self.source.tree, f"O={self.objects}", f"M={directory}")
        return ("make", *places, *self.make_options)

    @contextmanager
    def external_work(self, name: str) -> Iterator[tuple["Kernel", Path]]:
        """This kernel and a directory, in which a later build of modules resumes this one."""
        with locked(f"{name}-{self.key}") as work:
            yield self, work

    @property
    def image(self) -> Path:
        return self.objects / "arch/x86/boot/bzImage"

    @property
    def vmlinux(self) -> Path:
        return self.objects / "vmlinux"

    @property
    def stock_modules(self) -> Path:
        return self.objects / "arch/x86/kvm"

    @property
    def kvm_dependencies(self) -> tuple[Path, ...]:
        modules = ModuleDirectory(self.objects).with_dependencies(MODULES)
        return tuple(path for name, path in modules.items() if name not in MODULES)


class HeadersOnly(Kernel):
    """Its `objects` were built by someone else, and their own Makefile picks the compiler."""

    def make_external(self, directory: Path) -> tuple[str | Path, ...]:
        return ("make", "-C", self.objects, f"M={directory}")


@dataclass(frozen=True, kw_only=True)
class _EditedKernel(Kernel):
    fragments: tuple[str, ...]
    patched: Files
    own: Fragment | None

    @contextmanager
    def external_work(self, name: str) -> Iterator[tuple[Kernel, Path]]:
        """Each edit gives the kernel new paths, and Kbuild compiles again when a path changes."""
        with _built(self.source, self.fragments, self.patched, self.own) as work:
            source = replace(self.source, tree=work / "tree")
            (work / name).mkdir(exist_ok=True)
            yield replace(self, source=source, objects=work / "objects"), work / name


def _key(
    source: Source, fragments: tuple[str, ...], variant: Files | str, own: Fragment | None = None
) -> str:
    return content_key(source.key, *config_options(fragments, source.series, own), variant)


def _configure(step: Step, make: tuple[str, ...], source: Source, options: list[str]) -> str:
    config, wanted = step.directory / "objects/.config", step.directory / "wanted.config"
    step.run(*make, "tinyconfig")
    wanted.write_text("\n".join([*options, ""]))
    merge = source.tree / "scripts/kconfig/merge_config.sh"
    step.run(merge, "-m", "-O", config.parent, config, wanted)
    step.run(*make, "olddefconfig")
    return config.read_text()


def _reads(stamp: Path, text: str) -> bool:
    return stamp.exists() and stamp.read_text() == text


@contextmanager
def configured_kernel(
    title: str,
    source: Source,
    fragments: tuple[str, ...],
    patched: Files,
    own: Fragment | None = None,
) -> Iterator[tuple[Step, tuple[str, ...]]]:
    """The build tree that all kernels of these fragments share, and the make that builds in it."""
    require(*TOOLS)
    options = config_options(fragments, source.series, own)
    key = _key(source, fragments, patched, own)
    name = work_name(source, fragments)
    if edited := bool(source.own or own):
        # All trees of a version share one, so that a second checkout costs only its differences.
        fragment = str(own.path.resolve()) if own else ""
        name = recent("kernel-work", content_key(source.series, *fragments, fragment))
    with locked(name) as work:
        step = Step(title, work, BrokenKernelError)
        tree, stamp = work / "tree", work / "configured-with"
        if not edited or not _reads(work / "built", key):
            (work / "built").unlink(missing_ok=True)
        if edited:
            # Configuring takes seconds, and only a change to Kconfig's own input calls for it.
            key = content_key(follow(step, source, fragments), *options, patched)
        elif not (work / "linked").exists():
            step.run("cp", "-alT", source.tree, empty_directory(tree))
            (work / "linked").touch()
        lay_over(tree, patched, source.tree)
        make = ("make", "-C", str(tree), f"O={work / 'objects'}")
        if not _reads(stamp, key):
            stamp.unlink(missing_ok=True)
            check_config(source, options, own, _configure(step, make, source, options))
            stamp.write_text(key)
        yield step, make


@contextmanager
def _built(
    source: Source, fragments: tuple[str, ...], patched: Files, own: Fragment | None
) -> Iterator[Path]:
    """The directory of the build tree, with this kernel in its `objects`."""
    title = f"Building Linux {source.release}{', patched' if patched else ''}"
    key = _key(source, fragments, patched, own)
    with configured_kernel(title, source, fragments, patched, own) as (step, make):
        if not _reads(step.directory / "built", key):
            step.run(*make, JOBS, "bzImage", "modules", env=_IDENTITY)
            (step.directory / "built").write_text(key)
        yield step.directory


def _keep_objects(work: Path, out: Path) -> None:
    empty_directory(out / "objects").rmdir()
    shutil.copytree(work / "objects", out / "objects", symlinks=True, ignore=_INTERMEDIATES)


def build_kernel(
    source: Source, fragments: tuple[str, ...], patched: Files, own: Fragment | None = None
) -> Kernel:
    """Kernels that differ only in `patched` share a build tree, so the second is quick."""
    key = _key(source, fragments, patched, own)

    def build(out: Path) -> None:
        with _built(source, fragments, patched, own) as work:
            _keep_objects(work, out)

    if not source.own and not own:
        return Kernel(source, product("kernel", key, build) / "objects", key)
    objects = product("kernel", key, build, transient=True) / "objects"
    return _EditedKernel(
        source, objects, key, transient=True, fragments=fragments, patched=patched, own=own
    )


def prepare_kernel(source: Source, fragments: tuple[str, ...]) -> Kernel:
    """Only what modules are compiled against: it has no image, and no symbols to link them to."""
    key = _key(source, fragments, "prepared")

    def build(out: Path) -> None:
        title = f"Preparing Linux {source.release}"
        with configured_kernel(title, source, fragments, {}) as (step, make):
            step.run(*make, JOBS, "modules_prepare")
            _keep_objects(step.directory, out)

    objects = product("kernel", key, build) / "objects"
    return Kernel(source, objects, key, make_options=("KBUILD_MODPOST_WARN=1",))
